//! Tests both cgroup versions on a tree of plain files. The end-to-end tests use the kernel.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use tempfile::TempDir;

use super::*;
use crate::formats::Limits;

const LIMITS: Limits =
    Limits { cpu_millis: 500, mem_bytes: Some(1 << 26), processes: 64, cpu_cap: false };

struct Tree(TempDir);

impl Tree {
    fn with(files: &[(&str, &str)]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for (path, text) in files {
            fs::create_dir_all(tree.path(path).parent().unwrap()).unwrap();
            fs::write(tree.path(path), text).unwrap();
        }
        tree
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn dir(&self, path: &str) -> Option<String> {
        Some(self.path(path).display().to_string())
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn v1_group(&self) -> Group {
        let cpu = self.dir("cpu");
        let memory = self.dir("memory");
        let pids = self.dir("pids");
        Group::of(Arc::new(Layout { unified: None, cpu, memory, pids }), "a")
    }

    fn v2_group(&self) -> Group {
        let dir = || self.dir("");
        Group::of(Arc::new(Layout { unified: dir(), cpu: dir(), memory: dir(), pids: dir() }), "a")
    }

    fn v2_mounts(&self, own: &str) -> Mounts {
        let line = format!("30 1 0:26 / {} rw - cgroup2 cgroup2 rw", self.0.path().display());
        Mounts::parse(&line, &format!("0::{own}\n"))
    }
}

#[test]
fn v1_limits_cpu_memory_swap_and_processes() {
    let files = [
        ("cpu/t-a/cpu.shares", "512"),
        ("memory/t-a/memory.limit_in_bytes", "67108864"),
        ("memory/t-a/memory.memsw.limit_in_bytes", "67108864"),
        ("pids/t-a/pids.max", "64"),
    ];
    let tree = Tree::with(&files.map(|(path, _)| (path, "")));
    tree.v1_group().create(&LIMITS).unwrap();
    assert_eq!(files.map(|(path, _)| tree.read(path)), files.map(|(_, text)| text));

    fs::rename(tree.path(files[2].0), tree.path("memory/t-a/memory.swappiness")).unwrap();
    tree.v1_group().create(&LIMITS).unwrap();
    assert!(tree.read("memory/t-a/memory.swappiness").starts_with('0'));
}

#[test]
fn v2_limits_cpu_memory_swap_and_processes_and_kills_in_one_write() {
    let files = [
        ("t-a/cpu.weight", "50"),
        ("t-a/memory.max", "67108864"),
        ("t-a/memory.swap.max", "0"),
        ("t-a/pids.max", "64"),
        ("t-a/cgroup.kill", "1"),
    ];
    let tree = Tree::with(&files.map(|(path, _)| (path, "")));
    tree.v2_group().create(&LIMITS).unwrap();
    tree.v2_group().kill();
    assert_eq!(files.map(|(path, _)| tree.read(path)), files.map(|(_, text)| text));
}

#[test]
fn a_limit_that_cannot_be_set_is_an_error_that_names_file_and_value() {
    let error = Tree::with(&[]).v2_group().create(&LIMITS).unwrap_err().to_string();
    assert!(
        error.starts_with("cannot write \"50\" to /") && error.contains("cpu.weight"),
        "{error}"
    );
}

#[test]
fn kills_and_peak_are_read_on_both_versions() {
    let tree = Tree::with(&[
        ("memory/t-a/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n"),
        ("memory/t-a/memory.max_usage_in_bytes", "4096\n"),
        ("t-a/memory.events", "max 9\noom 5\noom_kill 3\noom_group_kill 0\n"),
    ]);
    assert_eq!(tree.v1_group().usage(), Usage { oom_kills: 2, mem_peak: Some(4096) });
    assert_eq!(tree.v2_group().usage(), Usage { oom_kills: 3, mem_peak: None });
}

#[test]
fn memory_in_use_and_its_peak_leave_out_caches_on_both_versions() {
    let tree = Tree::with(&[
        ("memory/t-a/memory.usage_in_bytes", "250000000\n"),
        ("memory/t-a/memory.kmem.usage_in_bytes", "5000000\n"),
        (
            "memory/t-a/memory.stat",
            "active_file 1\ntotal_shmem 9\ntotal_inactive_file 200000000\ntotal_active_file 25000000\n",
        ),
        ("t-a/memory.current", "250000000\n"),
        (
            "t-a/memory.stat",
            "shmem 9\ninactive_file 200000000\nactive_file 25000000\nslab_reclaimable 5000000\n",
        ),
    ]);
    for group in [tree.v1_group(), tree.v2_group()] {
        assert_eq!(group.mem(), Some(20_000_000));
        for (largest, peak) in [(0, 26), (90, 90), (300, 256)] {
            assert_eq!(group.mem_peak(256_000_000, || largest * 1_000_000), peak * 1_000_000);
        }
    }
}

#[test]
fn processes_in_a_tasks_own_cgroups_count_and_foreign_ones_do_not() {
    let tree = Tree::with(&[("t-a/cgroup.procs", "30\n0\n"), ("t-a/x/y/cgroup.procs", "20\n")]);
    assert_eq!(tree.v2_group().processes(), [20, 30]);
}

#[test]
fn a_containers_view_of_v1_leads_to_its_own_cgroup() {
    let mounts = Mounts::parse(
        "1 0 0:1 /docker/c /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
         2 0 0:2 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
         3 0 0:3 / /mnt/my\\040memory rw - cgroup cgroup rw,memory\n",
        "4:pids:/\n3:memory:/a:b\n2:cpuset:/\n1:cpu,cpuacct:/docker/c/job\n0::/\n",
    );
    let base = |controller, root: Option<&str>| {
        mounts.hierarchy_of(controller).map(|hierarchy| mounts.base(hierarchy, root.map(Path::new)))
    };
    assert_eq!(base(Controller::Cpu, None), Some("/sys/fs/cgroup/cpu,cpuacct/job".into()));
    assert_eq!(base(Controller::Memory, None), Some("/mnt/my memory/a:b".into()));
    assert_eq!(base(Controller::Pids, None), None);
    for root in ["/batch", "batch", "/sys/fs/cgroup/cpuset/batch"] {
        assert_eq!(base(Controller::Memory, Some(root)), Some("/mnt/my memory/batch".into()));
    }
}

#[test]
fn the_ceiling_is_the_tightest_limit_above_the_agents_leaf() {
    let tree = Tree::with(&[
        ("a/memory.max", "1000\n"),
        ("a/cpu.max", "max 100000\n"),
        ("a/b/memory.max", "2000\n"),
        ("a/b/cpu.max", "150000 100000\n"),
        ("a/b/allot-daemons/memory.max", "10\n"),
    ]);
    let ceiling = CgroupCeiling::read(&tree.v2_mounts("/a/b/allot-daemons"), None);
    assert_eq!(ceiling, CgroupCeiling { cpu_millis: Some(1500), mem_bytes: Some(1000) });
}

#[test]
fn on_v2_the_agent_moves_itself_to_a_leaf_and_nobody_else() {
    let me = std::process::id().to_string();
    let tree = Tree::with(&[
        ("cgroup.procs", "1\n"),
        ("shared/cgroup.type", "domain"),
        ("shared/cgroup.procs", &format!("1\n{me}\n")),
        ("own/cgroup.type", "domain"),
        ("own/cgroup.procs", &format!("{me}\n")),
        ("own/allot-daemons/cgroup.procs", ""),
    ]);
    v2::vacate(&tree.path("own")).unwrap();
    assert_eq!(tree.read("own/allot-daemons/cgroup.procs"), me);
    assert_eq!(v2::vacate(&tree.path("shared")).unwrap_err().kind(), ErrorKind::ResourceBusy);
    v2::vacate(&tree.path("")).unwrap();
    assert!(!tree.path("shared/allot-daemons").exists() && !tree.path("allot-daemons").exists());
}

#[test]
fn a_directory_that_only_looks_like_a_cgroup_enforces_nothing() {
    let tree = Tree::with(&[("cgroup.controllers", "cpu memory pids\n")]);
    let (layout, failure) = probe(&tree.v2_mounts("/"), None, "allot-a");
    assert_eq!(layout, None);
    assert!(failure.unwrap().contains("not in a cgroup file system"));
    assert_eq!(fs::read_dir(tree.path("")).unwrap().count(), 1);
}
