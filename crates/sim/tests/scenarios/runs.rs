//! Small runs whose figures can be worked out by hand.

use allot_sim::Source;
use allot_sim::report::{Ending, page};

use super::{assert_near, json, run, runs_of, tenant};

const NODE: &str = "[agents.node]\nresources = 'cpus:4;mem:8GiB'\n";

fn work(name: &str, tasks: u64, shape: &str, duration: &str) -> String {
    format!(
        "[frameworks.{name}]\ntasks = {tasks}\nshape = '{shape}'\ntask_duration = '{duration}'\n"
    )
}

#[test]
fn three_waves_of_three_leave_a_cpu_idle_until_the_last_has_started() {
    let run = run(&format!("{NODE}{}", work("a", 9, "cpus:1;mem:2560MiB", "10s")));
    assert_eq!((run.ending, run.tasks.tasks_finished), (Ending::Finished, 9));
    assert_near(run.simulated_seconds, 30.003, 1e-9);
    assert_eq!([run.wait_seconds.p50, run.wait_seconds.max], [10.002, 20.003]);
    assert_near(run.utilisation.get("cpus"), 0.75, 0.001);
    assert_near(run.idle_while_wanted.get("cpus"), 2.0 / 3.0, 0.001);
    assert_near(tenant(&run, "a").share.unwrap(), 7.5 / 8.0, 0.01);
}

#[test]
fn the_papers_example_gives_each_two_thirds() {
    let run = run(&format!(
        "duration = '5min'\n[agents.node]\nresources = 'cpus:9;mem:18GiB'\n{}{}",
        work("a", 1000, "cpus:1;mem:4GiB", "10s"),
        work("b", 1000, "cpus:3;mem:1GiB", "10s"),
    ));
    run.tenants.iter().for_each(|it| assert_near(it.share.unwrap(), 2.0 / 3.0, 0.01));
    assert_eq!((run.ending, run.tasks.tasks_running), (Ending::Duration, 5));
    assert_eq!(run.wait_seconds.max, 300.0);
}

#[test]
fn revoked_work_is_counted_and_run_again() {
    let run = run(&format!(
        "{NODE}[roles.b]\nguarantee = 'cpus:2'\n{}stop_time = '3s'\n{}start = '70s'\n",
        work("a", 2, "cpus:2", "10min"),
        work("b", 1, "cpus:2", "1min"),
    ));
    assert_eq!((run.revocations, run.tasks.tasks_launched, run.tasks.tasks_finished), (1, 4, 3));
    assert_near(tenant(&run, "b").wait_seconds.max, 33.0, 0.01);
    assert_near(run.lost_work_cpu_seconds, 2.0 * 103.0, 0.01);
}

#[test]
fn a_fair_share_revokes_long_work_only_if_it_checkpoints_or_the_limit_allows() {
    let run = |master: &str, keys: &str| {
        run(&format!(
            "[master]\n{master}\n{NODE}{}{keys}\n{}start = '2h'\n",
            work("a", 4, "cpus:1", "3h"),
            work("b", 1, "cpus:1", "10min"),
        ))
    };
    let protected = run("", "");
    assert_eq!(protected.revocations, 0);
    assert_near(tenant(&protected, "b").wait_seconds.max, 3600.0, 0.01);

    let saved = run("", "checkpoints = true");
    assert_eq!((saved.revocations, saved.lost_work_cpu_seconds), (1, 0.0));
    assert_near(tenant(&saved, "b").wait_seconds.max, 30.0, 0.01);
    assert_near(saved.simulated_seconds, 3.0 * 3600.0 + 600.0, 0.1);

    let lost = run("max_lost_work = '3h'\nmin_runtime = '0s'", "");
    assert_near(lost.lost_work_cpu_seconds, 7230.0, 0.01);
}

#[test]
fn a_drain_loses_work_only_at_a_deadline() {
    let revocations = |deadline: &str| {
        let drain =
            format!("[failures.upgrade]\nkind = 'drain'\nat = '1min'\nlasts = '1h'\n{deadline}");
        run(&format!("{NODE}{}{drain}", work("a", 2, "cpus:1", "10min"))).revocations
    };
    assert_eq!(["", "deadline = '5min'", "deadline = '15min'"].map(revocations), [0, 2, 0]);
}

#[test]
fn what_can_never_fit_is_named_and_not_waited_for() {
    let text = format!(
        "{NODE}executor_overhead = 'cpus:0.5'\n[roles.capped]\nlimit = 'cpus:1'\n{}{}{}{}{}constraints = 'rack=r9'",
        work("fits", 1, "cpus:1", "1s"),
        work("huge", 2, "cpus:5", "1s"),
        work("snug", 3, "cpus:4", "1s"),
        work("capped", 4, "cpus:2", "1s"),
        work("picky", 5, "cpus:1", "1s"),
    );
    let run = run(&text);
    assert_eq!((run.tasks.tasks_finished, run.tasks.tasks_never_fit), (1, 14));
    assert!(run.simulated_seconds < 2.0);
    let reasons = [
        ("huge", "big enough"),
        ("snug", "overhead"),
        ("capped", "limit"),
        ("picky", "constraints"),
    ];
    assert_eq!(run.never_fit.len(), reasons.len());
    for (it, (name, why)) in run.never_fit.iter().zip(reasons) {
        assert!(it.name == name && it.reason.contains(why), "{it:?}");
    }
}

#[test]
fn a_run_that_cannot_go_on_says_why() {
    let run = run(&format!(
        "[master]\nrevocation = 'off'\n{NODE}[roles.owner]\nguarantee = 'cpus:3'\n{}",
        work("a", 2, "cpus:2", "1s")
    ));
    assert_eq!((run.ending, run.tasks.waiting_tasks), (Ending::Stalled, 2));
    let page = page("", std::slice::from_ref(&run));
    assert!(run.wait_seconds.p50.is_infinite() && page.contains("never") && !page.contains("NaN"));
    assert!(
        run.stuck[0].count == 2 && run.stuck[0].reason.contains("guarantee"),
        "{:?}",
        run.stuck
    );
}

#[test]
fn a_short_partition_loses_nothing_and_a_long_one_or_a_crash_runs_tasks_again() {
    for (kind, lasts, lost) in [
        ("partition", "5min", 0),
        ("partition", "15min", 4),
        ("crash", "10s", 4),
        ("master", "20min", 0),
    ] {
        let failure = format!("[failures.it]\nkind = '{kind}'\nat = '1min'\nlasts = '{lasts}'\n");
        let run = run(&format!("{NODE}{}{failure}", work("a", 4, "cpus:1", "1h")));
        assert_eq!((run.tasks.tasks_lost, run.tasks.tasks_finished), (lost, 4), "{kind} {lasts}");
    }
}

#[test]
fn more_shapes_than_the_master_takes_demands_all_run() {
    let shapes: Vec<_> = (1..=1200).map(|mem| format!("cpus:1;mem:{mem}")).collect();
    let run = run(&format!(
        "[agents.node]\nresources = 'cpus:400;mem:1TiB'\n\
         [frameworks.a]\ntasks = 1200\ntask_duration = '1s'\nshape = {shapes:?}"
    ));
    assert_eq!((run.ending, run.tasks.tasks_finished), (Ending::Finished, 1200));
}

#[test]
fn a_seed_gives_the_same_bytes_and_a_sweep_the_same_workload() {
    let text = format!("{NODE}{}rate = 2\n", work("a", 200, "cpus:1", "exponential(3s)"));
    let mut source = Source::parse("FILE", &text).unwrap();
    source.sweep("seed=1,1,2").unwrap();
    source.sweep("agents.node.count=1, 9").unwrap();
    let runs = runs_of(&source);
    assert_eq!(runs[1].name, "seed=1 agents.node.count=9");
    assert_eq!((json(&runs[0]), page("", &runs[..2])), (json(&runs[2]), page("", &runs[2..4])));
    assert_ne!(runs[0].simulated_seconds, runs[4].simulated_seconds);
    let work = |at: usize| runs[at].capacity.used.get("cpus") * runs[at].simulated_seconds;
    assert_near(work(0), work(1), 1e-6);
    assert!(runs[0].wait_seconds.max > 1.0 && runs[1].wait_seconds.max < 0.01);
}

#[test]
fn the_page_stands_alone_and_keeps_text_as_text() {
    let text =
        format!("description = '<script>x</script>'\n{NODE}{}", work("a", 9, "cpus:1", "1s"));
    let page = page("<b>", &[run(&text)]);
    assert!(page.contains("&lt;script&gt;x") && page.contains("&lt;b&gt;"));
    assert!(
        ["<script", "<b>", "http:", "https:", "src=", "href=", "NaN"]
            .iter()
            .all(|it| !page.contains(it))
    );
    assert_eq!(page.matches("<figure>").count(), 5);
}

#[test]
fn a_tenant_that_runs_for_a_moment_of_a_long_day_has_its_share() {
    let tenants = [work("a", 1, "cpus:4", "10s"), work("b", 1, "cpus:2", "10s")];
    let run = run(&format!(
        "duration = '1day'\n{NODE}[roles.typo]\n{}{}start = '1h'",
        tenants[0], tenants[1]
    ));
    assert_near(tenant(&run, "a").share.unwrap(), 1.0, 0.001);
    assert_near(tenant(&run, "b").share.unwrap(), 0.5, 0.001);
    assert_eq!(run.notes, ["no framework is in the role typo"]);
}

#[test]
fn traces_in_the_public_formats_replay_on_their_own_machines() {
    let pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time\n\
        p1,1000,512,1,500,,LS,Running,0,60,0\np2,1000,512,1,500,,BE,Running,0,60,0\np3,1000,512,8,1000,,LS,Pending,5,9,\n";
    let nodes = "sn,cpu_milli,memory_mib,gpu,model\nn1,4000,8192,1,T4\n";
    let job = |cpus| {
        format!(
            r#"{{"job/uuid":"j{cpus}","job/user":"a","submit-time-ms":0,"run-time-ms":60000,"job/resource":[
        {{"resource/type":"resource.type/cpus","resource/amount":{cpus}}},{{"resource/type":"resource.type/mem","resource/amount":64}}]}}"#
        )
    };
    let jobs = format!("[{},{},{}]", job(1), job(2), job(9));
    let hosts = r#"[{"hostname":"h","resources":{"cpus":{"*":4},"mem":{"*":1000}}}]"#;
    for (trace, agents, misfit) in [(pods, nodes, "p3"), (&jobs, hosts, "j9")] {
        let (dir, mut source) = (tempfile::tempdir().unwrap(), Source::default());
        for (key, text) in [("file", trace), ("agents_file", agents)] {
            std::fs::write(dir.path().join(key), text).unwrap();
            source.put("", ["trace", "", key], dir.path().join(key).to_str().unwrap());
        }
        let run = runs_of(&source).remove(0);
        assert_eq!((run.tasks.tasks_submitted, run.tasks.tasks_finished), (3, 2));
        assert_eq!(run.never_fit[0].name, misfit);
        assert_near(run.simulated_seconds, 60.0, 0.01);
    }
}
