//! What a task finds in an image, and what it is on the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use allot_model::{File, Reason, Source, TaskSpec};
use allot_tests::images::{EntryType, Image, Layer, Registry};
use allot_tests::wait_until;

use super::{ORDINARY, attempts, checked, for_both_users, hold_as, release, sandbox};
use crate::rig::{Rig, proc_file, script, task};

/// An image with a shell, a few tools and the user `app`, who owns `/home/app`.
pub(super) fn base() -> Image {
    let programs = ["sh", "cat", "chown", "grep", "id", "ls", "mkdir", "setpriv", "sleep", "stat"];
    let layer = Layer::new()
        .programs(programs)
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:70:71::/home/app:/bin/sh\n")
        .file("etc/group", "root:x:0:\napp:x:71:\n")
        .file("etc/hosts", "from the build")
        .directory("tmp", 0o1777)
        .entry(EntryType::Directory, "home/app", &[], |it| {
            it.set_uid(70);
            it.set_gid(71);
            it.set_mode(0o700);
        });
    Image::new().layer(layer)
}

pub(super) fn inside(reference: &str, mut task: TaskSpec) -> TaskSpec {
    task.image = Some(Box::new(reference.into()));
    task
}

pub(super) fn output_of(rig: &mut Rig, task: TaskSpec) -> String {
    let (end, output) = rig.run(task);
    assert_eq!(end.exit_code, Some(0), "{end:?}\n{output}");
    output
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn the_configuration_applies_and_each_task_starts_from_the_images_own_files() {
    let registry = Registry::start();
    let report = "echo \"$*\" $(id -u):$(id -g) $(pwd) $HOME $COLOUR $SIZE $(ls ~); : > ~/left";
    let image = base()
        .set("Entrypoint", ["sh", "-ec", report, "sh"])
        .set("Cmd", ["default"])
        .set("Env", ["PATH=/bin", "COLOUR=red", "SIZE=small"])
        .set("WorkingDir", "/srv/missing")
        .set("User", "app");
    let image = registry.push("app:1", &image);
    for_both_users("", &[], |rig| {
        let plain = inside(&image, task("plain", &[]));
        assert_eq!(output_of(rig, plain), "default 70:71 /srv/missing /home/app red small\n");
        let mut changed = inside(&image, task("changed", &["a", "b"]));
        changed.command.env.insert("SIZE".into(), "large".into());
        changed.command.cwd = Some(".".into());
        assert_eq!(output_of(rig, changed), "a b 70:71 /allot/sandbox /home/app red large\n");

        let mut run = |id, user: &str, argv: &[&str]| {
            let mut task = inside(&image, task(id, argv));
            let image = task.image.as_mut().unwrap();
            image.entrypoint = Some(String::new());
            image.user = Some(user.into());
            rig.run(task)
        };
        let hosts = fs::read_to_string("/etc/hosts").unwrap();
        assert_eq!(run("names", "0", &["cat", "/etc/hosts"]).1, hosts);
        let top = "allot\nbin\ndev\netc\nhome\nlib\nlib64\nproc\nsrv\nsys\ntmp\n";
        let listed = run("top", "0", &["ls", "/"]).1;
        assert!(listed.lines().all(|name| top.contains(name) || name == "usr"), "{listed}");
        let (end, _) = run("absent", "0", &["perl"]);
        assert_eq!(end.exit_code, Some(127));
        assert!(end.message.contains("not found in the image"), "{end:?}");
        let (end, _) = run("stranger", "nobody", &["id"]);
        assert!(end.message.contains("has no user \"nobody\""), "{end:?}");
        let scratch = rig.data_dir.join("scratch");
        wait_until("the overlays are removed", || fs::read_dir(&scratch).unwrap().count() == 0);
    });
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn a_namespace_is_reused_only_if_its_image_is_unchanged() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base());
    let other = registry.push("app:2", &base().layer(Layer::new().file("tmp/other", "")));
    for_both_users("", &[], |rig| {
        rig.principal = Some("alice".parse().unwrap());
        let steps = [(&image, ":", ""), (&other, ":", "other\n"), (&image, ": > /tmp/a", "")];
        let steps = steps.into_iter().chain([(&image, ": > /dev/shm/b", ""), (&image, ":", "")]);
        for (number, (image, change, seen)) in steps.enumerate() {
            let text = format!("ls; ls /tmp; ls /dev/shm; : > mine; {change}");
            let mut task = inside(image, script(&format!("t{number}"), &text));
            task.command.cwd = Some(".".into());
            assert_eq!(output_of(rig, task), seen, "{number}");
        }
    });
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn the_images_root_is_the_tasks_user_and_reaches_nothing_of_the_host() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base());
    for_both_users("", &[], |rig| {
        let victim = hold_as(rig, "alice", script("victim", ""));
        let mut held = inside(&image, script("held", "[ $(id -u) = 0 ]; mkdir /new"));
        held.command.cwd = Some(".".into());
        let pid = hold_as(rig, "bob", held);
        assert!(proc_file(pid, "status").contains(&format!("Uid:\t{ORDINARY}\t{ORDINARY}\t")));
        release(rig, "held");

        let data = rig.data_dir.display();
        let ways_out = [
            ("parent", format!("ls /../..{data} || ls /allot/sandbox/../../..{data}")),
            ("init", "ls /proc/1/root/".into()),
            ("process", format!("ls /proc/{victim}/root{data}")),
            ("kernel", "echo 1 > /proc/sys/vm/drop_caches".into()),
            ("allot", ": > /allot/new".into()),
            ("control", ": > /new".into()),
        ];
        assert_eq!(output_of(rig, inside(&image, script("t", &attempts(&ways_out)))), "control\n");
        release(rig, "victim");
    });
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn an_entrypoint_changes_owners_and_user_and_is_never_the_hosts_root() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base());
    let text = "stat -c %u:%g /home/app /bin/sh; cd /allot/sandbox; : > root; : > app; chown app app
        exec setpriv --reuid app --regid app --clear-groups sh -ec ': > /home/app/x; id -u; ! mkdir /x 2>&-'";
    for user in ["nobody", "root"] {
        let mut rig = Rig::new(&["--task-users", user]);
        rig.restart_agent();
        assert_eq!(output_of(&mut rig, inside(&image, script("t", text))), "70:71\n0:0\n70\n");
        let owner = |name| fs::metadata(sandbox(&rig, "t").join(name)).unwrap().uid();
        assert_eq!(owner("root") == ORDINARY, user == "nobody");
        assert!(owner("root") != 0 && owner("app") > 2_000_000_000);
    }
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn files_a_health_check_and_the_stop_signal_work_in_an_image() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base().set("StopSignal", "SIGINT").set("User", "app"));
    for_both_users("", &[], |rig| {
        rig.principal = Some("alice".parse().unwrap());
        let text = "trap 'exit 7' INT; : > /tmp/up; cat sent; grep -c ^root: fetched; while sleep 0.05; do :; done";
        let check = "[ $(id -u) = 70 ] && [ -e sent ] && [ -d /home/app ]";
        let mut task = inside(&image, checked("t", text, check));
        task.grace = Duration::from_secs(600);
        task.files = vec![
            File::new("sent", Source::Content(b"sent\n"[..].into())),
            File::new("fetched", Source::AgentPath("/etc/passwd".into())),
        ];
        rig.launch(task.clone());
        assert!((0..2).any(|_| rig.next_update("t").healthy == Some(true)));
        wait_until("it is ready", || rig.output("t") == "sent\n1\n");
        rig.kill("t");
        assert_eq!(rig.end_of("t").exit_code, Some(7));

        task.id = "missing".parse().unwrap();
        task.files[1].source = Source::AgentPath("/no/such/file".into());
        assert_eq!(rig.run(task).0.reason, Some(Reason::FetchFailed));
    });
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn a_gpu_comes_with_the_nodes_and_libraries_of_its_cdi_file() {
    let setup = r#"mount -t tmpfs none /dev; mount -t tmpfs none /mnt; mknod -m 666 /dev/null c 1 3
        for node in nvidia0 nvidia1 nvidiactl nvidia-extra; do mknod -m 666 /dev/$node c 1 5; done
        echo driver > /mnt/libcuda.so.550.1; ln -s libcuda.so.550.1 /mnt/libcuda.so.1
        echo '{"kind": "nvidia.com/gpu", "containerEdits": {"env": ["DRIVER=550"], "mounts": [
            {"hostPath": "/mnt/libcuda.so.550.1", "containerPath": "/opt/nv/libcuda.so.550.1", "options": ["ro"]}]},
            "devices": [{"name": "1", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia-extra"}]}}]}' > /mnt/nvidia.json"#;
    let registry = Registry::start();
    let image = registry.push("app:1", &base().set("Env", ["LD_LIBRARY_PATH=/own"]));
    let flags = ["--resources", "cpus:4;mem:1GiB;gpus:{0,1}", "--cdi-dirs", "/mnt"];
    for_both_users(setup, &flags, |rig| {
        let text = "for node in /dev/nvidia*; do : < $node && echo $node; done
            echo $DRIVER $CUDA_VISIBLE_DEVICES $LD_LIBRARY_PATH; cat ${LD_LIBRARY_PATH#*:}/libcuda.so.1";
        let mut task = inside(&image, script("t", text));
        task.resources = "cpus:0.5;mem:64MiB;gpus:{1}".parse().unwrap();
        let nodes = "/dev/nvidia-extra\n/dev/nvidia1\n/dev/nvidiactl\n";
        let expected = format!("{nodes}550 0 /own:/usr/lib/allot-drivers\ndriver\n");
        assert_eq!(output_of(rig, task), expected);
        assert_eq!(output_of(rig, inside(&image, script("none", "echo /dev/nv*"))), "/dev/nv*\n");
    });
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn the_images_other_users_can_read_the_files_that_were_sent() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base());
    let cluster = allot_tests::Cluster::start();
    fs::write(cluster.scratch().join("app.conf"), "sent").unwrap();
    let command = "setpriv --reuid 70 --regid 71 --clear-groups cat /allot/sandbox/app.conf";
    let run = ["run", "--image", &image, "--file", "app.conf", "--"];
    assert_eq!(cluster.allot(run.into_iter().chain(command.split(' '))).success().stdout, "sent");
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn a_new_volume_starts_with_the_images_files_and_keeps_what_happens_to_them() {
    let registry = Registry::start();
    let layer = Layer::new().file("home/app/rc", "rc\n").file("big/file", vec![1; 2 << 20]);
    let image = registry.push("app:1", &base().layer(layer));
    let cluster = allot_tests::Cluster::start();
    cluster.allot(["volume", "create", "v", "--size", "1MiB"]).success();
    let run = |mount: &str, script: &str| {
        cluster.allot(["run", "--image", &image, "--volume", mount, "--", "sh", "-ec", script])
    };
    assert!(run("v:/big", ":").failure().stderr.contains("exceed its size"));
    let script = "cd /home/app; stat -c '%u %a' .; cat rc; echo changed >rc";
    assert_eq!(run("v:/home/app", script).success().stdout, "70 700\nrc\n");
    assert_eq!(run("v:/home/app", script).success().stdout, "70 700\nchanged\n");
}
