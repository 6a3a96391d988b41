//! The path to which a task's output is also written, and the placeholders in it.

use crate::records::{JOB_LABEL, OWN_FRAMEWORKS};
use crate::{FrameworkName, Invalid, TaskSpec};

const PLACEHOLDERS: [&str; 5] = ["name", "index", "task", "run", "step"];
/// As `PATH_MAX`, less its NUL.
const MAX_BYTES: usize = 4095;

/// Writes a path so that nothing in it is read as a placeholder.
pub fn escape(path: &str) -> String {
    path.replace('{', "{{").replace('}', "}}")
}

/// The path for one task of this framework, if it has an `output`.
pub fn of_task(task: &TaskSpec, framework: &FrameworkName) -> Result<Option<String>, Invalid> {
    let framework = framework.as_str();
    let job = task.labels.get(JOB_LABEL).filter(|_| framework.starts_with(OWN_FRAMEWORKS));
    let variable = |name: &str| task.command.env.get(name).map(String::as_str);
    let value = |placeholder: &str| match placeholder {
        "name" => job.map_or(framework, String::as_str),
        "index" => variable("ALLOT_TASK_INDEX").unwrap_or("0"),
        "run" => variable("ALLOT_JOB_RUN").unwrap_or("1"),
        "step" => variable("ALLOT_JOB_STEP").unwrap_or_default(),
        _ => task.id.as_str(),
    };
    task.output.as_deref().map(|pattern| expand(pattern, value)).transpose()
}

pub(crate) fn validate(pattern: &str) -> Result<(), Invalid> {
    let refuse = |why| Err(Invalid::value("output path", pattern, why));
    Invalid::unless_within("bytes in the output path", pattern.len(), MAX_BYTES)?;
    if !pattern.starts_with('/') {
        refuse("it must start with '/'")
    } else if pattern.contains(char::is_control) {
        refuse("it contains a control character")
    } else if matches!(pattern.rsplit('/').next(), Some("" | "." | "..")) {
        refuse("it is a directory; add a file name, such as {name}-{index}.out")
    } else {
        expand(pattern, |_| "").map(drop)
    }
}

fn expand<'a>(pattern: &str, value: impl Fn(&str) -> &'a str) -> Result<String, Invalid> {
    let mut path = String::new();
    let mut rest = pattern;
    while let Some(at) = rest.find(['{', '}']) {
        path += &rest[..at];
        rest = &rest[at..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            path += &rest[..1];
            rest = &rest[2..];
            continue;
        }
        let found = rest.strip_prefix('{').and_then(|it| it.split_once('}'));
        let Some((name, after)) = found.filter(|(name, _)| PLACEHOLDERS.contains(name)) else {
            let why = "use {name}, {index}, {task}, {run} or {step}, and write a brace twice to \
                       mean itself";
            let shown = rest.split_inclusive('}').next().unwrap_or(rest);
            return Err(Invalid::value("placeholder in the output path", shown, why));
        };
        path += &value(name).replace(['/', '\0'], "_");
        rest = after;
    }
    Ok(path + rest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Command, TaskTemplate};

    #[test]
    fn placeholders_name_the_job_or_else_the_framework() {
        let resources = TaskTemplate::default_resources();
        let mut task = TaskSpec::new("t.7".parse().unwrap(), resources, Command::new(["true"]));
        task.output = Some(escape("/a{b}") + "/{name}-{index}-{run}/{task}");
        task.labels.insert(JOB_LABEL.into(), "sweep".into());
        task.command.env.insert("ALLOT_TASK_INDEX".into(), "../7".into());
        let path = |framework: &str| of_task(&task, &framework.parse().unwrap()).unwrap().unwrap();
        assert_eq!(path("allot.jobs"), "/a{b}/sweep-.._7-1/t.7");
        assert_eq!(path("mine"), "/a{b}/mine-.._7-1/t.7");
    }

    #[test]
    fn a_bad_path_is_refused_with_its_cause() {
        for (pattern, cause) in [
            ("logs/a", "start with '/'"),
            ("/logs/", "add a file name"),
            ("/logs/{id}.out", "\"{id}\": use {name}"),
            ("/logs/{name", "\"{name\""),
            ("/logs/a}", "\"}\""),
        ] {
            let why = validate(pattern).unwrap_err().to_string();
            assert!(why.contains(cause), "{why}");
        }
    }
}
