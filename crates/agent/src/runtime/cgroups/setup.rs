//! Probes which cgroup controllers work for this agent, by trying each one.

use std::path::Path;
use std::sync::Arc;

use super::files::{self, CgroupError};
use super::{Controller, Group, Mounts, v2};
use crate::formats::{Layout, Limits};
use crate::runtime::start;

/// Why some limit is not enforced.
pub(crate) type ProbeFailure = String;

/// Returns the layout for cgroups called `name`, with only the controllers that work, or `None` if
/// no cgroup can be created. Also returns the first failure, if there was one.
pub(crate) fn probe(
    mounts: &Mounts,
    root: Option<&Path>,
    name: &str,
) -> (Option<Layout>, Option<ProbeFailure>) {
    let mut layout = Layout::default();
    let mut failure = None;
    let trial = format!("{name}-probe");
    let on_v1 = Controller::ALL.into_iter().any(|controller| mounts.v1(controller).is_some());

    let unified = mounts.unified().filter(|_| !on_v1).map(|hierarchy| mounts.base(hierarchy, root));
    if let Some(base) = &unified {
        if let Err(error) = test_layout(unified_at(&base.join(&trial))) {
            return (None, Some(error.to_string()));
        }
        layout = unified_at(&base.join(name));
    }

    for controller in Controller::ALL {
        let missing = || format!("the {} controller is not available", controller.name());
        let result = match (&unified, mounts.v1(controller)) {
            (Some(base), _) if v2::offers(base, controller) => v2::vacate(base)
                .and_then(|()| v2::enable(base, controller))
                .map(|()| (base.clone(), unified_at(&base.join(&trial))))
                .map_err(|error| error.to_string()),
            (Some(base), _) => Err(format!("{} in {}", missing(), base.display())),
            (None, Some(hierarchy)) => Ok((mounts.base(hierarchy, root), Layout::default())),
            (None, None) => Err(missing()),
        };
        let result = result.and_then(|(base, mut candidate)| {
            candidate.set_directory(controller, &base.join(&trial));
            test_layout(candidate).map(|()| base).map_err(|error| error.to_string())
        });
        match result {
            Ok(base) => layout.set_directory(controller, &base.join(name)),
            Err(why) => failure = failure.or(Some(why)),
        }
    }
    ((layout != Layout::default()).then_some(layout), failure)
}

fn unified_at(dir: &Path) -> Layout {
    Layout { unified: Some(dir.to_string_lossy().into_owned()), ..Layout::default() }
}

/// Creates, limits, joins and removes a cgroup, as a task would.
fn test_layout(layout: Layout) -> Result<(), CgroupError> {
    let layout = Arc::new(layout);
    let group = Group::of(layout.clone(), "probe");
    let attempt = || {
        for dir in layout.directories() {
            files::make_unless_there(dir)?;
            if !dir.join("cgroup.procs").exists() {
                let why = std::io::Error::other("it is not in a cgroup file system");
                return Err(CgroupError::new("use", dir, why));
            }
        }
        layout.create()?;
        group.create(&Limits {
            cpu_millis: 1000,
            mem_bytes: Some(1 << 30),
            processes: 16,
            cpu_cap: false,
        })?;
        start::test_join(&group.join_files()?).map_err(|error| {
            let dir = layout.directories().first().copied().unwrap_or(Path::new(""));
            CgroupError::new("start a process beneath", dir, error)
        })
    };
    attempt().and(layout.remove())
}
