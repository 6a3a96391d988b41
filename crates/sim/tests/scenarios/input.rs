//! Scenarios as people write them, and their mistakes.

use allot_sim::Source;

use super::{json, run};

const CLEAN: &str = "[agents.node]\ncount = 2\nresources = 'cpus:4;mem:8GiB'\n\
    [frameworks.web]\ntasks = 20\nshape = 'cpus:1;mem:1GiB'\ntask_duration = 'uniform(1s, 9s)'\n";

#[test]
fn other_spellings_read_like_the_clean_one() {
    for text in [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n\r\n")),
        CLEAN.replace("task_duration", "Task-Duration").replace("[agents", "[AGENTS"),
        CLEAN.replace("'cpus:1;mem:1GiB'", "{ cpus = 1, mem = '1 GB' }").replace("= 20", "= '20'"),
        CLEAN
            .replace("[agents.node]", "[[agents]]")
            .replace("[frameworks.web]", "[[frameworks]]\nname = 'web'"),
    ] {
        assert_eq!(json(&run(&text)), json(&run(CLEAN)), "{text}");
    }
}

#[test]
fn a_mistake_names_its_line_and_its_remedy() {
    for (old, new, message) in [
        ("resources", "resourses", "line 3: resourses: unknown key; did you mean \"resources\"?"),
        (
            "[frameworks.",
            "[framework.",
            "line 4: framework: unknown key; did you mean \"frameworks\"?",
        ),
        ("= 20", "= -1", "line 5: tasks: invalid value \"-1\": use a whole number"),
        ("= 20", "= [1, 2]", "line 5: tasks: expected one value"),
        ("= 20", "= twenty", "line 5, column 9: "),
        ("tasks = 20", "rate = 2", "line 5: rate: this never ends"),
        ("tasks = 20", "", "line 4: \"web\" needs tasks"),
        ("= 20", "= 20\nTASKS = 3", "line 6: TASKS: this is given twice"),
        ("= 20", "= 20\nbehaviour = 'hoard'", "did you mean \"hoards\"?"),
        ("= 20", "= 20\nexecutors = 2", "line 6: executors: this needs behaviour"),
        ("= 20", "= 50000000\ncount = 2", "there are 100000000 tasks: the limit is"),
        ("uniform(1s, 9s)", "30", "a duration needs a unit"),
        (
            "[agents.node]",
            "offer_hold = '1s'\n[agents.node]",
            "line 1: offer_hold: this goes under [master]",
        ),
        ("[agents.node]", "[agents]", "line 2: write [agents.NAME]"),
        ("count = 2", "count = 0", "there are no agents"),
    ] {
        let source = Source::parse("FILE", &CLEAN.replace(old, new));
        let error = source.and_then(|it| it.scenarios()).unwrap_err().to_string();
        assert!(error.contains(message), "{new}: {error}");
    }
}

#[test]
fn an_override_that_would_change_nothing_is_refused() {
    for (assignment, message) in [
        ("offer_hlod=1s", "did you mean \"offer_hold\"?"),
        ("frameworks.wbe.tasks=1", "none of the frameworks is named \"wbe\""),
        ("frameworks.*.task=1", "did you mean \"tasks\"?"),
        ("trace.speedup=2", "no trace file is given"),
        ("offer_hold=1h", "is longer than"),
        ("offer_hold", "has no '='"),
    ] {
        let mut source = Source::parse("FILE", CLEAN).unwrap();
        let error = source.set(assignment).and_then(|()| source.scenarios()).unwrap_err();
        assert!(error.to_string().contains(message), "{assignment}: {error}");
    }
}

#[test]
fn no_damage_to_a_scenario_makes_its_reader_panic() {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for (_, text) in allot_sim::scenario::shipped::ALL.into_iter().cycle().take(1500) {
        let mut text: Vec<_> = text.chars().collect();
        let at = random.usize(..text.len() - 9);
        let scraps = [
            "",
            "[",
            "]]",
            ".",
            "=",
            "\n",
            "é",
            "9999999999999999999",
            "-",
            "1e308",
            "{a={b=1}}",
            "\"",
        ];
        text.splice(at..at + random.usize(..9), random.choice(scraps).unwrap().chars());
        let source = Source::parse("FILE", &String::from_iter(text));
        refused += usize::from(source.and_then(|it| it.scenarios()).is_err());
    }
    assert!((500..1500).contains(&refused), "{refused}");
}
