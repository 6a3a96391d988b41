//! Times the simulator on a large cluster, with a tenth of the tasks and with all of them.

use std::time::Instant;

use allot_sim::{Source, simulate};

/// 50,000 agents of three kinds and 1,000 frameworks of four.
fn scenario(tasks: u64, arrivals: &str) -> String {
    let mut text = String::new();
    for (name, count, resources) in [
        ("small", 20_000, "cpus:4;mem:16GiB"),
        ("large", 25_000, "cpus:8;mem:32GiB"),
        ("roomy", 5_000, "cpus:8;mem:128GiB"),
    ] {
        text += &format!("[agents.{name}]\ncount = {count}\nresources = '{resources}'\n");
    }
    let shapes = ["cpus:1;mem:2GiB", "cpus:2;mem:4GiB", "cpus:1;mem:8GiB", "cpus:4;mem:8GiB"];
    for (number, shape) in shapes.iter().enumerate() {
        text += &format!(
            "[frameworks.kind{number}]\ncount = 250\ntasks = {}\n{arrivals}\nshape = '{shape}'\n\
             task_duration = 'exponential(1min)'\n",
            tasks / 1000
        );
    }
    text
}

fn peak_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("a peak");
    line.trim().trim_end_matches("kB").trim().parse::<u64>().expect("a number") / 1024
}

fn main() {
    let only = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    for (name, arrivals) in [("steady", "rate = 2"), ("burst", "")] {
        let mut times = Vec::new();
        for tasks in
            [100_000, 1_000_000].into_iter().filter(|it| format!("{name}-{it}.").contains(&only))
        {
            let began = Instant::now();
            let source = Source::parse(name, &scenario(tasks, arrivals)).expect("valid TOML");
            let run =
                simulate(&source.scenarios().expect("a valid scenario")[0], |_| {}).expect("a run");
            assert_eq!(run.tasks.tasks_finished, tasks);
            times.push(began.elapsed().as_secs_f64());
            println!(
                "{name}, {tasks} tasks: {:.1} s, peak {} MiB; p99 wait {:.3} s, {} revocations",
                began.elapsed().as_secs_f64(),
                peak_mib(),
                run.wait_seconds.p99,
                run.revocations
            );
        }
        if let [few, many] = times[..] {
            println!("{name}: ten times the tasks take {:.1} times as long", many / few);
        }
    }
}
