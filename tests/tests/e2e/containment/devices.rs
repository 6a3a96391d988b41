//! Which devices a task can open. Copies of `/dev/zero` stand in for them.

use allot_model::TaskSpec;

use super::for_both_users;
use crate::executor_link::{guest, puppet, run_guest};
use crate::rig::script;

const SETUP: &str = "mount -t tmpfs none /dev; mount -t tmpfs none /mnt; mkdir /dev/dri
    mknod -m 666 /dev/null c 1 3
    for node in nvidia0 nvidia5 nvidiactl fpga0 dri/render kvm other ../mnt/stray; do
        mknod -m 666 /dev/$node c 1 5
    done";
const FLAGS: [&str; 6] = [
    "--resources",
    "cpus:4;mem:1GiB;gpus:{0,1};fpgas:{0};cards:{a}",
    "--device-nodes",
    "cards:a=/dev/dri/render",
    "--shared-devices",
    "/dev/kvm,/dev/dri",
];
const NODES: &str = "nvidia0 nvidia5 nvidiactl fpga0 dri/render kvm other ../mnt/stray";

fn with(mut task: TaskSpec, devices: &str) -> TaskSpec {
    task.resources = format!("cpus:0.5;mem:64MiB;{devices}").parse().unwrap();
    task
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_task_opens_only_its_own_devices_and_the_shared_ones() {
    for_both_users(SETUP, &FLAGS, |rig| {
        let text = format!(
            "for node in {NODES}; do (: < /dev/$node) 2>/dev/null && printf '%s ' $node; done
            echo \"[$CUDA_VISIBLE_DEVICES] [$ALLOT_DEVICES_GPUS]\""
        );
        for (number, (devices, opened)) in [
            ("gpus:{1}", "nvidia5 nvidiactl kvm [0] [1]\n"),
            ("", "kvm [] []\n"),
            ("gpus:{0,1};cards:{a}", "nvidia0 nvidia5 nvidiactl dri/render kvm [0,1] [0,1]\n"),
            ("fpgas:{0}", "fpga0 kvm [] []\n"),
            ("", "kvm [] []\n"),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(rig.run(with(script(&format!("t{number}"), &text), devices)).1, opened);
        }
    });
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn an_executor_has_the_devices_of_its_tasks_while_they_run() {
    for_both_users(SETUP, &FLAGS, |rig| {
        rig.launch(with(puppet(rig, "e"), "fpgas:{0}"));
        run_guest(rig, with(guest("a", "e", "wait"), "gpus:{1};cards:{a}"));
        let executor = rig.site.task_processes()[0];
        let opened = || {
            let opens = |node: &&str| {
                std::fs::File::open(format!("/proc/{executor}/root/dev/{node}")).is_ok()
            };
            Vec::from_iter(NODES.split(' ').filter(opens)).join(" ")
        };
        assert_eq!(opened(), "nvidia5 nvidiactl fpga0 dri/render kvm");
        run_guest(rig, with(guest("b", "e", "wait"), "gpus:{0}"));
        rig.kill("a");
        allot_tests::wait_until("its devices go", || opened() == "nvidia0 nvidiactl fpga0 kvm");
    });
}
