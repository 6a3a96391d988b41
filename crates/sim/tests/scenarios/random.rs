//! Random scenarios with every behaviour and failure. A debug build also checks the core's
//! invariants.

use allot_sim::report::Ending;

fn scenario(random: &mut fastrand::Rng) -> String {
    let mut pick =
        |words: &str| random.choice(words.split(' ').collect::<Vec<_>>()).unwrap().to_string();
    let mut text = format!(
        "seed = {}\ncommit_time = '{}'\n[master]\nrevocation = '{}'\noverhead_policy = '{}'\n\
         [agents.node]\ncount = 3\nresources = 'cpus:4;mem:8GiB'\nexecutor_overhead = '{}'\n",
        pick("1 2 3 4 5"),
        pick("0s 5ms 300ms"),
        pick("on on off"),
        pick("uncharged charged minimum"),
        pick("none cpus:0.25"),
    );
    for name in ["a", "b", "c"] {
        let behaviour = pick("declares open hoards slow spark");
        text += &format!(
            "[frameworks.{name}]\nbehaviour = '{behaviour}'\nstart = '{}'\ntasks = 12\n{}\nstop_time = '{}'\n\
             shape = ['cpus:1', 'cpus:{};mem:2GiB']\ntask_duration = 'exponential({})'\n{}\n",
            pick("0s 10s 2min"),
            pick("rate=1 rate=0.1 priority=1"),
            pick("0s 5s"),
            pick("0.1 2 2.5 9"),
            pick("1s 1min 5min"),
            if behaviour == "spark" {
                "executor = 'cpus:0.25;mem:1GiB'\nexecutors = 1"
            } else {
                ""
            },
        );
    }
    for name in ["x", "y"] {
        let (kind, at, lasts) =
            (pick("crash partition drain master"), pick("0s 5s 100s"), pick("0s 20s 12min"));
        text += &format!("[failures.{name}]\nkind = '{kind}'\nat = '{at}'\nlasts = '{lasts}'\n");
    }
    text
}

#[test]
fn every_task_is_accounted_for() {
    for seed in 0..60 {
        let text = scenario(&mut fastrand::Rng::with_seed(seed));
        let run = super::run(&text);
        let tasks = run.tasks;
        let story = || format!("seed {seed}\n{text}\n{tasks:?}\n{:?}", run.stuck);
        assert!(run.ending == Ending::Finished, "{}", story());
        let ends = tasks.tasks_finished + tasks.tasks_never_fit;
        assert_eq!((tasks.tasks_submitted, ends), (36, 36), "{}", story());
        let attempts = tasks.tasks_finished + tasks.tasks_revoked + tasks.tasks_lost;
        assert!(tasks.tasks_launched >= attempts, "{}", story());
    }
}
