//! Cached files and output files, for contained tasks with and without an image.

use std::fs;

use allot_tests::images::Registry;
use allot_tests::{Secured, Site};

use super::images::{base, inside, output_of};
use super::{ORDINARY, for_both_users};
use crate::files::cached::Server;
use crate::output_file::writing;
use crate::rig::script;

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn a_task_gets_cached_files_and_an_output_file_but_cannot_reach_the_cache() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base().set("User", "app"));
    let server = Server::start();
    for_both_users("", &[], |rig| {
        rig.principal = Some("alice".parse().unwrap());
        for id in ["host", "image", "again"] {
            let path = rig.site.scratch().join("logs").join(id);
            let mut task = server.task(id, "/etag");
            task.output = Some(path.display().to_string());
            let task = if id == "image" { inside(&image, task) } else { task };
            assert_eq!(output_of(rig, task), "abc");
            assert_eq!(fs::read_to_string(path).unwrap(), "abc");
        }
        assert_eq!(server.downloads(), 1);

        let cache = rig.data_dir.join("content");
        output_of(rig, script("look", &format!("! ls {}", cache.display())));
        let (end, _) = rig.run(writing(&cache.join("planted"), "plant", "true"));
        assert_eq!(end.exit_code, Some(126), "{end:?}");
        assert!(!cache.join("planted").exists());
    });
}

#[test]
#[ignore = "needs root, user namespaces and overlayfs"]
fn a_sent_directory_reaches_an_image_and_leaves_the_sandbox_under_either_user() {
    let registry = Registry::start();
    let image = registry.push("app:1", &base().set("User", "app"));
    for user in [0, ORDINARY] {
        let cluster = Secured::start(1);
        let dir = cluster.root().join("agent");
        fs::create_dir(&dir).unwrap();
        std::os::unix::fs::chown(&dir, Some(user), Some(user)).unwrap();
        let mut command = cluster.command_as(user, "allot-agent");
        command.env("ALLOT_TOKEN", cluster.token("agents --kind agent"));
        command.args(["--master", &cluster.addresses[0], "--resources", "cpus:2;mem:2GiB"]);
        command.args(["--containment", "required", "--isolation", "none", "--data-dir"]).arg(&dir);
        let agent = Site::start(&cluster, &mut command);
        agent.wait_for_output("registered with the master");

        let here = cluster.scratch();
        fs::create_dir(here.join("in")).unwrap();
        fs::write(here.join("in/run"), "cd $ALLOT_SANDBOX; cat in/data; : > in/result").unwrap();
        fs::write(here.join("in/data"), "sent\n").unwrap();
        let alice = cluster.token("alice --kind framework");
        for (name, flags) in [("host", String::new()), ("image", format!("--image {image} "))] {
            let run = format!("run --name {name} {flags}--cwd . --file in -- sh in/run");
            assert_eq!(cluster.allot(&alice, &run).success().stdout, "sent\n");
            cluster.allot(&alice, &format!("cp {name}:in {name}")).success();
            let kept = fs::read_dir(here.join(name)).unwrap().map(|it| it.unwrap().file_name());
            assert_eq!(Vec::from_iter(kept), ["result"], "{name}, under the user {user}");
        }
    }
}
