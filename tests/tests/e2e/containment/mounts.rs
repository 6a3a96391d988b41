//! Mounting paths of the host, with and without an image.

use allot_model::{Mount, Reason};
use allot_tests::images::Registry;

use super::for_both_users;
use super::images::{base, inside, output_of};
use crate::rig::script;

const SETUP: &str = "mount -t tmpfs none /mnt; cd /mnt; mkdir -p allowed/closed/open allowed/data/inner other
    mount -t tmpfs -o mode=777 none allowed/data/inner; chmod 777 allowed/data; chmod 700 allowed/closed
    echo text > allowed/file; ln -s /mnt/allowed/data allowed/inward; ln -s ../other allowed/outward
    cd $OLDPWD";

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn a_task_mounts_what_the_operator_allows_and_its_user_can_reach() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base());
    for_both_users(SETUP, &["--allow-mount", "/mnt/allowed"], |rig| {
        rig.principal = Some("alice".parse().unwrap());
        for place in ["host", "image"] {
            let task = |id: &str, text, mounts: &[Mount]| {
                let mut task = script(&format!("{place}-{id}"), text);
                task.mounts = mounts.into();
                if place == "image" { inside(&image, task) } else { task }
            };
            let mounts = [
                Mount::host("/mnt/allowed/file", "/new/data/file"),
                Mount::host("/mnt/allowed/inward", "/new/data"),
                Mount::host("/mnt/allowed/data", "in/sandbox").read_only(),
                Mount::host("/mnt/allowed/file", "/etc/allot-test/file").read_only(),
            ];
            let text = "echo written > /new/data/inner/out; cat in/sandbox/inner/out /new/data/file
                cat /etc/allot-test/file; grep -c ^root: /etc/passwd
                for path in in/sandbox/x in/sandbox/inner/x; do (: > $path) 2>&- && echo $path; done; :";
            assert_eq!(output_of(rig, task("t", text, &mounts)), "written\ntext\ntext\n1\n");
            let unmounted = task("next", "[ ! -e /new ] && [ ! -e /etc/allot-test ]", &[]);
            output_of(rig, unmounted);

            for (id, source, target, why) in [
                ("other", "/mnt/other", "/x", "allows only /mnt/allowed"),
                ("climb", "/mnt/allowed/../other", "/x", "allows only /mnt/allowed"),
                ("link", "/mnt/allowed/outward", "/x", "a link leads outside /mnt/allowed"),
                ("closed", "/mnt/allowed/closed/open", "/x", "permission denied"),
                ("missing", "/mnt/allowed/missing", "/x", "no such file"),
                ("kind", "/mnt/allowed/data", "/etc/passwd", "not a directory"),
            ] {
                let (end, _) = rig.run(task(id, "true", &[Mount::host(source, target)]));
                assert_eq!(end.reason, Some(Reason::LaunchFailed), "{end:?}");
                assert!(end.message.contains(why), "{end:?}");
            }
        }
    });
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_mount_does_not_show_the_data_directory() {
    for_both_users("", &["--allow-mount", "/"], |rig| {
        let mut task =
            script("t", "ls -A site/agent; ! (: > site/agent/x) 2>&- && ls -d site/logs");
        task.mounts = vec![Mount::host(rig.site.root().to_str().unwrap(), "site")];
        assert_eq!(output_of(rig, task), "site/logs\n");
    });
}
