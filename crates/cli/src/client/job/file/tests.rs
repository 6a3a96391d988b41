//! Job files as people write them, and the errors that they get.

use super::*;

const HEAD: &str = "name = 'j'\nkind = 'batch'\ncommand = ['true']\n";

fn parse(text: &str) -> Result<api::JobSpec, String> {
    let file = TomlFile { name: "j.toml".into(), text: text.into() };
    JobFile::parse(file, Path::new("/nowhere")).map(|it| it.spec).map_err(|why| why.to_string())
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "name = 'j'\nkind = 'batch'\ncommand = '''a\nb'''\ntime_limit = '1min'\nmem = '1GiB'\nafter = ['x']\n";
    let untidy = "\u{feff}Name = 'j'\r\n\r\nKIND = 'Batch'\r\ncommand = '''a\r\nb'''\r\ntime-limit = '60 s'\r\nmem = 1024\r\nafter = 'x'";
    assert_eq!(parse(untidy).unwrap(), parse(clean).unwrap());
}

#[test]
fn a_key_of_the_job_below_a_section_is_refused() {
    assert_eq!(
        parse(&format!("{HEAD}[env]\nA = 1\nmem = '4GiB'")).unwrap_err(),
        "j.toml, line 6: mem is below [env], so it would be a variable and not the job's mem; \
         move it above the first [section], or write \"mem\" in quotes if you mean the variable"
    );
    for section in ["env", "labels", "max_per", " 'Env' ", "health"] {
        for line in
            ["gpus = 1", "Count = 2", "time-limit = '1h'", "retries = 1", "health.tcp = true"]
        {
            let error = parse(&format!("{HEAD}[{section}]\n{line}")).unwrap_err();
            assert!(error.starts_with("j.toml, line 5: "), "{error}");
            assert!(line.contains('.') || error.contains("above the first [section]"), "{error}");
        }
    }
    for (text, cause) in [
        ("[env]\nmemory = '4G'", "not the job's mem;"),
        ("[env]\ngpu = 1", "not the job's gpus;"),
        ("[env]\nname = 'j'", "name is below [env]"),
        ("NAME = 'j'\nKIND = 'batch'\n[ENV]\nMEM = 1", "MEM is below [env]"),
        ("name = 'j'\nkind = 'batch'\n[health]\ncommand = 'a'", "above [health]"),
    ] {
        assert!(parse(text).unwrap_err().contains(cause), "{text}");
    }
}

#[test]
fn a_variable_or_label_may_have_the_name_of_a_key() {
    let task = |rest: &str| {
        allot_model::TaskTemplate::try_from(parse(&format!("{HEAD}{rest}")).unwrap().task.unwrap())
            .unwrap()
    };
    for rest in ["[env]\n\"mem\" = 1", "[env]\n'mem' = 1", "env = { mem = 1 }", "env.mem = 1"] {
        assert_eq!(task(rest).command.env["mem"], "1", "{rest}");
        assert_eq!(task(rest).resources, task("").resources);
    }
    assert_eq!(task("[env]\nUSER = 'me'\nGPUS = 2").command.env.len(), 2);
    assert_eq!(task("[labels]\nname = 'a'\nenv = 'prod'\nschedule = 'b'").labels.len(), 3);
}

#[test]
fn a_refusal_is_located_by_its_field_and_not_by_its_words() {
    let file = TomlFile { name: "j.toml".into(), text: format!("{HEAD}after = 'x'") };
    let job = JobFile::parse(file, Path::new("/nowhere")).unwrap();
    let locate = |why: Invalid| job.locate(allot_model::Refusal::from(why).into()).to_string();
    assert_eq!(locate(Invalid::new("no such job").about("after")), "j.toml, line 4: no such job");
    assert_eq!(locate(Invalid::new("after: a while")), "after: a while");
}

#[test]
fn a_mistake_is_named_with_its_line_and_a_remedy() {
    for (rest, message) in [
        ("cuont = 3", "line 4: unknown key \"cuont\"; did you mean \"count\"?"),
        ("memory = 3", "line 4: unknown key \"memory\"; did you mean \"mem\"?"),
        (
            "[health]\ntcp = true\ncount = 2",
            "line 6: unknown key \"count\"; it belongs above the first [section]",
        ),
        (
            "[health]\nintervall = '1s'",
            "line 5: unknown key \"intervall\"; did you mean \"interval\"?",
        ),
        (
            "count = '3'",
            "line 4: count: expected a whole number, and found the text \"3\"; write 3 without quotes",
        ),
        ("count = -1", "line 4: count: -1 is negative or too large"),
        ("count = 0", "line 4: count: a batch job has 1 to 10000000"),
        ("grace = 5", "line 4: grace: a duration needs a unit; write 5s, 5min or 5ms"),
        (
            "max_down = 1",
            "line 4: max_down: it is for service jobs, and this is a batch job; take it out",
        ),
        ("\nafter = ['j']", "line 5: after: j -> j is a cycle; take \"j\" out"),
        ("[env]\nA = [1]", "line 5: env.A: expected one value, not a list"),
        (
            "[health]\nhttp = '/'",
            "line 4: health: the health check needs ALLOT_PORT0, and the task asks for 0 ports",
        ),
        ("Name = 'k'", "name is given twice"),
        ("\ntime_limit = '0s'", "line 5: time_limit: a time limit is from 1ms to a year"),
        (
            "[Health]\ntcp = true\nPort = '0'",
            "line 6: health.port: expected a whole number, and found the text \"0\"; write 0 without quotes",
        ),
        ("ports = [80, 70000]", "line 4: ports: 70000 is negative or too large"),
        ("[env]\nxY = 1\nxy = [1]", "line 6: env.xy: expected one value, not a list"),
        ("'health.tcp' = true", "line 4: unknown key \"health.tcp\"; it belongs under [health]"),
        (
            "resources = 'mem:1'\nmem = 2",
            "line 5: mem: it is in resources too; keep one of the two",
        ),
    ] {
        let error = parse(&format!("{HEAD}{rest}")).unwrap_err();
        assert!(error.starts_with("j.toml, line ") && error.ends_with(message), "{error}");
    }
    assert!(
        parse("name = 'j'\nkind = 'servce'").unwrap_err().ends_with("did you mean \"service\"?")
    );
    assert!(parse("").unwrap_err().starts_with("j.toml: name: it is missing"));
}

const NIGHTLY: &str = "name = 'n'\nkind = 'cron'\nschedule = '@daily'\nmem = '1GiB'\nretries = 2\n\
    user = 'me'\ngpus = 1\nsecrets = 'a'\nenv = { A = 1, B = 1 }\n\
    [steps.zip]\ncommand = 'z'\n\
    [steps.train]\ncommand = 't'\ncount = 5\nMem = '2GiB'\nsecrets = ['b']\nenv.B = 2\n\
    [steps.aside]\ncommand = 'a'\nafter = []\n\
    [on_failure]\nwebhook = 'https://chat.example/hook'\n";

fn template(task: &Option<api::TaskSpec>) -> TaskTemplate {
    task.clone().unwrap().try_into().unwrap()
}

#[test]
fn steps_follow_each_other_as_written_and_inherit_from_the_job() {
    let job = parse(NIGHTLY).unwrap();
    let order: Vec<_> =
        job.steps.iter().map(|it| format!("{} {:?} {}", it.name, it.after, it.count)).collect();
    assert_eq!(order, ["zip [] 1", "train [\"zip\"] 5", "aside [] 1"]);
    let train = template(&job.steps[1].task);
    assert_eq!(train.resources.to_string(), "cpus:1;mem:2GiB;gpus:1");
    assert_eq!(format!("{:?}", train.command.env), r#"{"A": "1", "B": "2"}"#);
    assert_eq!((train.secrets.len(), job.steps[1].batch.unwrap().retries), (2, 2));

    let hook = template(&job.on_failure.unwrap().task);
    assert_eq!(hook.resources.to_string(), "cpus:0.1;mem:128MiB");
    assert_eq!((hook.command.user.as_deref(), hook.secrets.len()), (Some("me"), 0));
    assert_eq!(parse(&NIGHTLY.replace('\n', "\r\n\r\n")), parse(NIGHTLY));
}

#[test]
fn a_mistake_in_a_section_is_named_with_its_line() {
    let head = "name = 'n'\nkind = 'batch'\n[steps.a]\ncommand = 'a'\n";
    for (rest, message) in [
        ("[steps.b]\ncpus = 1", "line 5: [steps.b] has no command"),
        (
            "[steps.b]\ncommand = 'b'\nafter = 'c'\n[steps.c]\ncommand = 'c'",
            "line 5: steps: b: after: a step can wait only for those above it, and c is not",
        ),
        (
            "[steps.train]\ncommand = 'b'\n[steps.c]\ncommand = 'c'\nafter = 'trian'",
            "line 7: steps: c: after: invalid step \"trian\": did you mean \"train\"?",
        ),
        ("role = 'r'", "line 5: unknown key \"role\"; it belongs above the first [section]"),
        ("mem = 'lots'", "line 5: mem: "),
        ("[steps.a.env]\nmem = 1", "line 6: mem is below [env]"),
        ("[steps.'b c']\ncommand = 'b'", "line 5: steps: invalid step name"),
        ("[on_failure]\nretries = 1", "line 5: on_failure: give either webhook"),
        (
            "[on_success]\nwebhook = 'chat.example'",
            "line 5: on_success: webhook: expected an address",
        ),
    ] {
        let error = parse(&format!("{head}{rest}")).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    for (text, message) in [
        ("name = 'n'\nkind = 'batch'\n[[steps]]\ncommand = 'a'", "such as [steps.train]"),
        (
            "name = 'n'\nkind = 'batch'\ncount = 2\n[steps.a]\ncommand = 'a'",
            "line 3: count: a job with steps has none",
        ),
        (
            "name = 'n'\nkind = 'cron'\nschedule = '@daily'\ncommand = 'a'\nafter = 'x'",
            "[steps.first]",
        ),
        (
            &format!("{HEAD}count = 3\nindices = [1, '2-3']"),
            "line 5: indices: 3 is not below the count",
        ),
        (
            &format!("{HEAD}env.A = '{}'", "a".repeat(96 * 1024 - 100)),
            "line 4: env: too many bytes",
        ),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}
