//! The readers of traces and lists of agents, on files that the tests write.

mod sacct;

use std::time::Duration;

use allot_sim::trace::{
    AgentGroup, Format, Trace, TraceError, parse_agent_resources, read_agents, read_trace,
};

use sacct::SACCT;

const HEADER: &str = "submit,duration,tenant,cpus,mem";
const PLAIN: &str = "submit,duration,tenant,cpus,mem,count,name
100,60,web,0.5,512,2,a
101.25,1500,etl,2,1.5GiB,1,b
130,0.125,web,1,64,3,c
";
const AGENTS: &str = "name,resources,count,attributes,executor_overhead
small,\"cpus:8;mem:32g;ports:[80,90-91]\",20,rack:r1,cpus:0.1
none,cpus:1,0,,
big,cpus:48;gpus:8;cpus(ml):16,,,
";
const PODS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,\
creation_time,deletion_time,scheduled_time
p0,1500,2048,2,1000,,LS,Running,10,100,40
p1,250,0,1,460,T4|P100,BE,Pending,20,25,
p2,1000,64,0,0,,BE,Running,30,,30
p3,0,0,0,0,,BE,Failed,30,40,30
";
const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\nn0,32000,1024,0,\nn1,500,2048,2,T4\n";
const JOBS: &str = r#"[
{"job/user": "a", "job/uuid": "u1", "submit-time-ms": -500, "run-time-ms": 9000,
 "job/priority": 50, "job/max-runtime": 9223372036854775807, "job/resource": [
  {"resource/type": "resource.type/cpus", "resource/amount": 2.0},
  {"resource/type": "resource.type/mem", "resource/amount": 1.024E3}]},
{"job/user": "b", "submit-time-ms": 250, "run-time-ms": 9000, "job/max-runtime": 4000,
 "job/group": null, "job/resource": [{"resource/type": "gpus", "resource/amount": 0.5}]}
]"#;
const HOSTS: &str = r#"[{"hostname": "0", "attributes": {"rack": 7}, "resources": {
 "cpus": {"*": 10, "eng": 2.5}, "mem": {"*": 1024}, "ports": {"*": [{"begin": 1, "end": 9}]}}}]"#;
const SWF: &str = "; Version: 2.2
;
 1  10 5 100.5  4 -1  512  8 200 2048 1  7 1 1 1 1 -1 -1
 2  20 0  50   -1 -1  512  2 200   -1 0 -1 1 1 1 1  1 10
 3  30 0  -1    4 -1   -1  4 200   -1 5  7 1 1 1 1 -1 -1
 4  40 0  10    1 -1   -1  1 200   -1 1  7 1 1 1 1 -1 -1
 4  40 0  10    1 -1   -1  1 200   -1 3  7 1 1 1 1 -1 -1
 5  -1 0  10    1 -1   -1  1 200   -1 1  7 1 1 1 1 -1 -1
 6  50 0  10    0 -1   -1 -1 200   -1 1  7 1 1 1 1 -1 -1
";

/// The message of an error calls the file `FILE`.
fn with_file<T>(
    content: impl AsRef<[u8]>,
    read: impl FnOnce(&std::path::Path) -> Result<T, TraceError>,
) -> Result<T, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    read(file.path()).map_err(|e| e.to_string().replace(file.path().to_str().unwrap(), "FILE"))
}

fn trace(content: impl AsRef<[u8]>) -> Result<Trace, String> {
    with_file(content, |path| read_trace(path, None))
}

fn agents(content: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let show = |group: &AgentGroup| {
        let AgentGroup { name, count, resources, reservations, attributes, overhead, .. } = group;
        format!("{count} {name} {resources} {reservations:?} [{attributes}] {overhead}")
    };
    Ok(with_file(content, read_agents)?.iter().map(show).collect())
}

fn rows(trace: &Trace) -> Vec<String> {
    let all = trace.tenants.iter().flat_map(|t| t.submissions.iter().map(move |s| (t, s)));
    all.map(|(t, s)| {
        format!(
            "{}/{} {} at {:?} for {:?}: {} x {} p{}",
            t.name, t.role, s.name, s.at, s.duration, s.count, s.shape, s.priority
        )
    })
    .collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "{message}\nlacks: {expected}");
}

#[test]
fn a_plain_trace_is_grouped_by_tenant_and_starts_at_zero() {
    let read = trace(PLAIN).unwrap();
    let expected = [
        "etl/etl b at 1.25s for 1500s: 1 x cpus:2;mem:1536MiB p0",
        "web/web a at 0ns for 60s: 2 x cpus:0.5;mem:512MiB p0",
        "web/web c at 30s for 125ms: 3 x cpus:1;mem:64MiB p0",
    ];
    assert_eq!(rows(&read), expected);
    assert_eq!(read.notes, [""; 0]);
}

#[test]
fn optional_columns_are_read_and_what_is_left_out_is_noted() {
    let read = trace(format!(
        "{HEADER},count,role,priority,GPU,disk,ports,resources,owner
1700000000.000001,5,a,1,0,,eng/x,-3,0.25,1g,2,licences:1.5,me
1700000000,0,a,1,0,4
1,5,b,1,0,0,,,,,,,
1,5,b,0,0,7,,,,,,,"
    ))
    .unwrap();
    let expected = [
        "a@a/a line 3 at 0ns for 0ns: 4 x cpus:1 p0",
        "a@eng.x/eng/x line 2 at 1µs for 5s: 1 x cpus:1;disk:1GiB;ports:2;gpus:0.25;\
         licences:1.5 p-3",
    ];
    assert_eq!(rows(&read), expected);
    let notes = [
        "columns not used (\"owner\"): 1",
        "rows shorter than the header, whose last cells count as empty: 1",
        "rows with a count of 0, left out: 1",
        "tasks that ask for no resource, left out: 7",
        "tasks that run for no time, kept: 4",
        "tenants with several roles, split into one TENANT@ROLE for each: 1",
    ];
    assert_eq!(read.notes, notes);
}

#[test]
fn every_format_reads_alike_in_any_encoding_and_line_end() {
    let forms = |text: &str| -> [Vec<u8>; 6] {
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        [
            text.replace('\n', "\r").into(),
            text.replace('\n', "\n\n \n").into(),
            text.trim_end().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into(),
        ]
    };
    for text in [PLAIN, PODS, JOBS, SWF, SACCT] {
        forms(text).iter().for_each(|form| assert_eq!(trace(form), Ok(trace(text).unwrap())));
    }
    for text in [AGENTS, NODES, HOSTS] {
        forms(text).iter().for_each(|form| assert_eq!(agents(form), Ok(agents(text).unwrap())));
    }
}

#[test]
fn a_table_as_people_save_it_reads_like_a_clean_one() {
    let (header, body) = PLAIN.split_once('\n').unwrap();
    let each_line = |change: fn(&str) -> String| PLAIN.lines().map(change).collect::<String>();
    let european = PLAIN.replace(',', ";").replace('.', ",");
    for form in [
        PLAIN.replace(',', "\t"),
        PLAIN.replace(',', " ,  "),
        PLAIN.replace(',', ";"),
        PLAIN.replace("1500", "\"1,500\""),
        PLAIN.replace("1500", "1.5E+03").replace(",2,a", ",2.0,a"),
        european.replace("1500", "1.500"),
        european.replace("1500", "1\u{a0}500,000"),
        european.replace("1,5GiB", "1.5GiB"),
        format!("sep=;\n{european};;;;;;\n"),
        format!("[March] jobs, all\n,,,\n{}\n,,,,,,\n# note\n{body}", header.to_uppercase()),
        format!("{header}\n{}", body.lines().rev().collect::<Vec<_>>().join("\n")),
        PLAIN.replace("\n130", &format!("\n\u{feff}{header}\n130")),
        each_line(|line| line.split(',').rev().collect::<Vec<_>>().join(",") + ",,\n"),
        each_line(|line| format!("\"x\ny\",{line},\"z\n\",\n"))
            .replacen("\"x\ny\"", "", 1)
            .replacen("\"z\n\"", "note", 1),
        each_line(|line| format!("\"{}\"\n", line.replace(',', "\",\""))),
    ] {
        assert_eq!(trace(&form).map(|t| t.tenants), Ok(trace(PLAIN).unwrap().tenants), "{form}");
    }
}

#[test]
fn a_number_that_reads_two_ways_is_refused() {
    let semicolons = |row: &str| trace(format!("{}\n{row}", HEADER.replace(',', ";")));
    let doubt = "the mark could stand for decimals or thousands";
    assert_refused(semicolons("0;1,500;a;1;1"), "write 1.5000 or 1500");
    assert_refused(semicolons("0;1.500;a;1;1"), doubt);
    assert_refused(semicolons("0,5;1.500;a;0.5;1"), doubt);
    assert_refused(semicolons("0;1,234;a;1;1.5GiB"), doubt);
    assert_refused(semicolons("0;1;a;0,5;1.125GiB"), doubt);
    assert_refused(trace(format!("{HEADER}\n0,\"1,500\",a,1,1")), doubt);
    let read = trace(format!("{HEADER}\n0,1.500,a,1,1")).unwrap();
    assert_eq!(read.tenants[0].submissions[0].duration, Duration::from_millis(1500));
}

#[test]
fn a_bad_row_is_named_by_line_and_column() {
    for (row, expected) in [
        ("0,soon,a,1,1", "column 2 (duration): found \"soon\": expected a number of seconds"),
        ("0,-1,a,1,1", "column 2 (duration): found \"-1\": a duration cannot be negative"),
        ("0,1e30,a,1,1", "column 2 (duration): found \"1e30\": expected at most 315360000 seconds"),
        ("NaN,1,a,1,1", "column 1 (submit): found \"NaN\": expected a number of seconds"),
        ("1700000000000,1,a,1,1", "column 1 (submit): found \"1700000000000\": expected at most"),
        ("0,1,a b,1,1", "column 3 (tenant): invalid tenant name \"a b\": it contains ' '"),
        ("0,1,a,,1", "column 4 (cpus): found nothing: expected a value"),
        ("0,1,a,1,2 parsecs", "column 5 (mem): found \"2 parsecs\": unknown unit"),
        ("0,1,a,1,1,2.5", "column 6 (count): found \"2.5\": expected a whole number"),
        ("0,1,a,1,1,1,cpus:2", "column 7 (resources): found \"cpus:2\": cpus is given in its own"),
        ("0,1,a,0,5,1,,x,y", "column 9: found \"y\": the header has only 8 columns"),
        ("0,1,a,1,1,1,,\"x\n0,1,a,1,1", "column 8: found \"0,1,a,1,1,1,,\\\"x\\n0,1,a,1,1\": exp"),
        ("0,1,a,1,1,1,,\"x\n0,1,a,1,1,1,,\"y", "column 8 (name): found \"x\\n0,1,a,1,1,1,,y\": e"),
    ] {
        let text = format!("\n{HEADER},count,resources,name\n0,1,a,1,1\n\n\n{row}\n");
        for end in ["\n", "\r\n", "\r"] {
            assert_refused(trace(text.replace('\n', end)), &format!("FILE, line 6, {expected}"));
        }
    }
}

#[test]
fn a_file_of_no_known_format_says_what_it_lacks() {
    assert_refused(trace("Submit;Tenant;CPUs\n0;a;1"), "trace it lacks the columns duration, mem");
    assert_refused(trace(PODS.replace("qos", "class")), "pod list it lacks the column qos");
    assert_refused(trace(format!("{HEADER},Memory\n")), "column 6: found \"Memory\": column 5 is");
    assert_refused(trace(HEADER), "FILE: it holds no task");
    assert_refused(trace(" \n"), "FILE: it is empty");
    assert_refused(trace(b"\x1f\x8b\x08\0"), "unpack an archive");
    assert_refused(trace(NODES), "it lists agents, not tasks");
    assert_refused(trace(HOSTS), "it lists agents, not tasks");
    assert_refused(agents(PLAIN), "it lists tasks, not agents");
    assert_refused(agents(SACCT), "it lists tasks, not agents");
    assert_refused(agents(JOBS), "it lists tasks, not agents");
    assert_refused(agents("name,cpus\na,1"), "lacks the column resources");
    let missing = with_file("", |path| read_agents(&path.with_extension("absent")));
    assert!(missing.unwrap_err().contains("cannot read it"));
}

#[test]
fn an_unknown_table_is_not_taken_for_another_format() {
    let headings = "h\t".repeat(18);
    let numbers = "1\t".repeat(18);
    for text in [
        format!("{headings}\n{}", "-1\t".repeat(18)),
        format!("# {headings}\n{numbers}"),
        "-1 ".repeat(14),
        "job_id,user,submit,start,end,ncpus\n1,a,0,0,5,1".into(),
        "name|qos|price\na|b|1".into(),
    ] {
        let first = text.lines().next().unwrap();
        assert_refused(trace(&text), &format!("line 1: found {first:?}: this is no known header"));
        assert_refused(trace(&text), "the Standard Workload Format or the output of sacct");
    }
    assert!(with_file(numbers, |path| read_trace(path, Some(Format::Swf))).is_ok());
}

#[test]
fn a_format_that_is_named_is_the_only_one_tried() {
    let all = [("CSV", PLAIN), ("Alibaba", PODS), ("cook", JOBS), ("SWF", SWF), ("sacct", SACCT)];
    for (name, own) in all {
        let format: Format = name.parse().unwrap();
        assert_eq!(format.to_string(), name.to_lowercase());
        for (_, text) in all {
            let read = with_file(text, |path| read_trace(path, Some(format)));
            assert_eq!(read.ok(), (text == own).then(|| trace(text).unwrap()));
        }
    }
    assert!("xml".parse::<Format>().is_err());
}

#[test]
fn limits_are_refused_at_the_row_that_passes_them() {
    let counted = |rows: &str| trace(format!("{HEADER},count\n{rows}"));
    assert!(counted("0,1,a,1,1,20000000").is_ok());
    assert_refused(counted("0,1,a,1,1,20000000\n0,1,a,1,1,1"), "line 3: too many tasks");
    assert_refused(counted("0,300000000,a,1,1,30000"), "line 2: the durations so far add up");
    let tenants: String = (0..=10_000).map(|n| format!("0,1,t{n},1,1,1\n")).collect();
    assert_refused(counted(&tenants), "line 10002: too many tenants");
    assert_refused(counted(&"x".repeat(1 << 21)), "expected a line of at most 1048576 bytes");
    let many = "name,resources,count\na,cpus:1,1\nb,cpus:1,1000000";
    assert_refused(agents(many), "too many agents: 1000001");
    let huge = with_file("", |path| {
        std::fs::File::create(path).unwrap().set_len(3 << 30).unwrap();
        read_trace(path, None)
    });
    assert_refused(huge, "above the limit of 2 GiB");
}

#[test]
fn alibaba_keeps_fractions_of_a_gpu_and_accounts_for_every_pod() {
    let read = trace(PODS).unwrap();
    let expected = [
        "BE/BE p1 at 10s for 5s: 1 x cpus:0.25;gpus:0.46 p0",
        "LS/LS p0 at 0ns for 60s: 1 x cpus:1.5;mem:2GiB;gpus:2 p0",
    ];
    assert_eq!(rows(&read), expected);
    let notes = [
        "tasks never scheduled, taken to run from creation to deletion: 1",
        "tasks that ask for no resource, left out: 1",
        "tasks that share a GPU, whose fractions add up over a machine's GPUs: 1",
        "tasks whose tenant is their qos class, since the file names no user: 3",
        "tasks with a gpu_spec, allowed on any type of GPU: 1",
        "tasks with no deletion_time, left out: 1",
    ];
    assert_eq!(read.notes, notes);
    assert_refused(trace(PODS.replace(",100,40", ",30,40")), "line 2, column 10 (deletion_time)");
    let nodes = [
        "1 n0 cpus:32;mem:1GiB {} [] cpus:0",
        "1 n1 cpus:0.5;mem:2GiB;gpus:2 {} [gpu_model:T4] cpus:0",
    ];
    assert_eq!(agents(NODES).unwrap(), nodes);
    assert_refused(agents(format!("{NODES}Total,32500,3072,2,\n,,,,")), "a row of sums");
    let alike = "tenants named like another but for case or a final '.', kept apart: 1";
    assert!(trace(PODS.replace("LS", "be")).unwrap().notes.contains(&alike.into()));
}

#[test]
fn cook_jobs_and_hosts_are_read() {
    let read = trace(JOBS).unwrap();
    let expected = [
        "a/a u1 at 0ns for 9s: 1 x cpus:2;mem:1GiB p50",
        "b/b job 2 at 750ms for 4s: 1 x gpus:0.5 p0",
    ];
    assert_eq!(rows(&read), expected);
    assert_eq!(read.notes, ["jobs that would outrun their job/max-runtime, ended there: 1"]);
    assert_eq!(trace(JOBS.trim_matches(['[', ']']).replace("]},\n", "]}\n")), Ok(read));
    assert_refused(trace(JOBS.replace("250", "\"x\"")), "line 6, column 37: found \"x\": expected");
    assert_refused(trace(JOBS.replace("250,", "250")), "line 6, column 41: found \"\\\"run-time");
    assert_refused(trace(JOBS.replace("job/user\": \"b", "user\": \"b")), "line 6, column 1: exp");
    let host = "1 0 cpus:12.5;mem:1GiB;ports:[1-9] {eng: cpus:2.5} [rack:7] cpus:0";
    assert_eq!(agents(HOSTS).unwrap(), [host]);
    assert_refused(agents(HOSTS.replace("2.5", "null")), "found \"null\": expected a string or");
    assert_refused(
        agents(format!("// hosts\n{HOSTS}")),
        "line 1, column 1: found \"// hosts\": this",
    );
    assert_refused(agents(HOSTS.repeat(2)), "an earlier agent is called 0");
}

#[test]
fn an_swf_job_becomes_a_task_for_each_processor() {
    let read = trace(SWF).unwrap();
    let expected = [
        "unknown/unknown job 2 at 10s for 50s: 2 x cpus:1;mem:512KiB p0",
        "user-7/user-7 job 1 at 0ns for 100.5s: 4 x cpus:1;mem:2MiB p0",
        "user-7/user-7 job 4 at 30s for 10s: 1 x cpus:1 p0",
    ];
    assert_eq!(rows(&read), expected);
    let notes = [
        "jobs of several processors, run as one-cpu tasks that start independently: 2",
        "jobs that follow another, submitted at their recorded time: 1",
        "jobs whose memory is unknown, given none: 1",
        "jobs whose user is unknown, given to the tenant \"unknown\": 1",
        "jobs with an unknown number of processors, left out: 1",
        "jobs with an unknown run time, left out: 1",
        "jobs with an unknown submit time, left out: 1",
        "jobs with no allocated processors, given those they requested: 1",
        "jobs with no requested memory, given what they used: 1",
        "lines for a part of a job's run (status 2, 3 or 4), left out: 1",
    ];
    assert_eq!(read.notes, notes);
    assert_refused(trace(SWF.replace("100.5", "-7")), "line 3, column 4 (run time): found \"-7\"");
    assert_refused(trace(SWF.replace("100.5", "")), "expected 18 fields");
}

#[test]
fn a_list_of_agents_has_groups_with_distinct_hostnames() {
    let expected = [
        "20 small cpus:8;mem:32GiB;ports:[80,90-91] {} [rack:r1] cpus:0.1",
        "1 big cpus:64;gpus:8 {ml: cpus:16} [] cpus:0",
    ];
    assert_eq!(agents(AGENTS).unwrap(), expected);
    assert_refused(agents(AGENTS.replace("count", "Counts")), "found \"Counts\": write count");
    assert_refused(agents(AGENTS.replace("executor_", "")), "write executor_overhead");
    assert!(agents(format!("{AGENTS}small-21,cpus:1")).is_ok());
    for (row, expected) in [
        ("big,cpus:1", "line 5, column 1 (name): found \"big\": an earlier agent is called big"),
        ("small-20,cpus:1", "an earlier agent is called small-20"),
        ("x,ports:5", "line 5, column 2 (resources)"),
        ("x,cpus:1,1,,cpus:2", "line 5, column 5 (executor_overhead)"),
    ] {
        assert_refused(agents(format!("{AGENTS}{row}")), expected);
    }
}

#[test]
fn an_agents_total_is_the_sum_of_its_entries() {
    for (text, total) in [
        ("cpus:2;cpus(a):4;mem(b):1g", "cpus:6;mem:1GiB"),
        ("gpus:2;gpus(a):1", "gpus:3"),
        ("gpus:{0,1};gpus(a):{2}", "gpus:{0,1,2}"),
        ("gpus:{0,1,2};gpus(a):{2,3}", "gpus:{0,1,2,3}"),
        ("ports:[1-9];ports(a):[20-21]", "ports:[1-9,20-21]"),
        ("ports:[1-9];ports(a):[8-12]", "ports:[1-12]"),
    ] {
        assert_eq!(parse_agent_resources(text).unwrap().0, total.parse().unwrap(), "{text}");
    }
    // A role's count must not come out of the unreserved ports or devices.
    for text in
        ["gpus:{0,1};gpus(a):1", "ports:[1-9];ports(a):2", "ports(a):[1];ports(b):[1]", "cpus(a):0"]
    {
        assert!(parse_agent_resources(text).is_err(), "{text}");
    }
}

#[test]
fn any_text_is_read_soundly_or_refused() {
    let pieces: Vec<_> =
        "\n~\r~,~;~\t~\"~ ~.~-~-1~0~1e308~e~é~\u{feff}~#~[~]~{~}~:~(a)~null~\\~NaN~\
                          1,000~9223372036854775807~99999999999999999999~gpus:{0}~ports(a):[80]"
            .split('~')
            .collect();
    let samples = [PLAIN, AGENTS, PODS, NODES, JOBS, HOSTS, SWF, SACCT, ""];
    let mut accepted = 0;
    for seed in 0..800 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = samples[seed as usize % samples.len()].as_bytes().to_vec();
        for _ in 0..if bytes.is_empty() { 40 } else { random.usize(1..4) } {
            let at = random.usize(..=bytes.len());
            let end = bytes.len().min(at + random.usize(..3));
            let piece = match random.u8(..10) {
                0 => vec![random.u8(..)],
                _ => random.choice(&pieces).unwrap().as_bytes().to_vec(),
            };
            bytes.splice(at..end, piece);
        }
        let read = std::panic::catch_unwind(|| (trace(&bytes), agents(&bytes)));
        let Ok(read) = read.unwrap_or_else(|_| panic!("seed {seed}")).0 else { continue };
        accepted += 1;
        assert!(read.tenants.is_sorted_by(|a, b| a.name < b.name), "seed {seed}");
        assert!(read.tenants.iter().any(|t| t.submissions[0].at.is_zero()), "seed {seed}");
        for all in read.tenants.iter().map(|tenant| &tenant.submissions) {
            assert!(all.is_sorted_by_key(|s| s.at), "seed {seed}");
            assert!(all.iter().all(|s| s.count > 0 && s.shape.check_request().is_ok()), "{seed}");
        }
    }
    assert!(accepted > 20, "only {accepted} were read, so little was checked");
}
