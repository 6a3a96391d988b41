//! Slurm's accounting records, as sacct prints them.

use super::{assert_refused, rows, trace};

pub const SACCT: &str = "\
JobID|JobName|User|Account|Submit|Start|End|Elapsed|State|AllocCPUS|NNodes|ReqMem
1|fit|ann|bio|2024-02-28T23:00:00|2024-02-29T00:00:00|2024-03-01T00:00:00|1-00:00:00|TIMEOUT|8|2|4Gn
1.batch|batch||bio|2024-02-29T00:00:00|2024-02-29T00:00:00|Unknown|1-00:00:00|CANCELLED|4|1|4Gn
1.0|a.out||bio|2024-02-29T00:00:00|2024-02-29T00:00:00|Unknown|1-00:00:00|CANCELLED|8|2|4Gn
2_4|x|bob|ml|2024-03-01T00:00:00|1709251200|2024-03-01T00:05:30|05:30|CANCELLED by 1|4|1|1Gc
2_[5-9%2]|x|bob|ml|2024-03-01T00:00:00|Unknown|Unknown|00:00:00|PENDING|0|1|1Gc
3|x|bob|ml|2024-03-01T00:00:00|None|2024-03-01T00:01:00|00:00:00|CANCELLED by 1|0|1|0?
4|x|bob|ml|2024-03-01T00:00:00|2024-03-01T00:01:00|2024-03-01T00:01:00|00:00:00|CANCELLED|1|1|0n
5|x|bob|ml|2024-03-01T00:00:00|2024-03-01T00:01:00|Unknown|00:09:00|RUNNING|1|1|1G
";
const COMMAND: &str = "sacct --allusers --allocations --duplicates --parsable2 --starttime=now";

#[test]
fn a_job_becomes_a_task_for_each_node_and_every_row_is_accounted_for() {
    let read = trace(SACCT).unwrap();
    let expected = [
        "ann/bio job 1 at 0ns for 86400s: 2 x cpus:4;mem:4GiB p0",
        "bob/ml job 2_4 at 90000s for 330s: 1 x cpus:4;mem:4GiB p0",
    ];
    assert_eq!(rows(&read), expected);
    let notes = [
        "columns not used (\"JobName\"): 1",
        "job steps, left out because their job's row covers them: 2",
        "jobs on several nodes, split into tasks that start independently: 1",
        "jobs that never started, left out: 3",
        "jobs that were still running, left out: 1",
    ];
    assert_eq!(read.notes, notes);
}

#[test]
fn other_forms_of_the_same_jobs_read_alike() {
    let (header, body) = SACCT.split_once('\n').unwrap();
    let reversed = |line: &str| line.rsplit('|').collect::<Vec<_>>().join("|") + "\n";
    let named = SACCT.replace("|fit|", "|\"a | b|c|");
    for form in [
        SACCT.replace('\n', "|\n"),
        named.replace('\n', "|\n"),
        named.lines().map(reversed).collect(),
        named,
        SACCT.replace('|', ";"),
        SACCT.lines().map(|line| format!("\"{}\"\n", line.replace('|', "\"|\""))).collect(),
        format!("{}\n{body}", header.to_lowercase()),
        SACCT.replace("Elapsed", "CPUTime"),
        SACCT.replace("JobID", "JobIDRaw").replace("AllocCPUS", "NCPUS"),
        SACCT.replace("2024-02-28T23:00:00", "1709161200"),
        SACCT.repeat(2),
    ] {
        assert_eq!(trace(&form).map(|t| t.tenants), Ok(trace(SACCT).unwrap().tenants), "{form}");
    }
}

#[test]
fn resources_come_from_the_allocation_or_else_the_request() {
    for (cells, expected) in [
        (
            "cpu=8,gres/gpu:a=4,gres/gpu=4,mem=1.50G,node=2|cpu=1|||9G",
            "2 x cpus:4;mem:768MiB;gpus:2",
        ),
        ("cpu=1,gres/gpu:a=1,gres/gpu:b=2,gres/gpumem=8G||||", "1 x cpus:1;gpus:3"),
        ("|billing=9,cpu=3,gres/gpu=2,mem=4000M,node=2|||", "2 x cpus:1.5;mem:2000MiB;gpus:1"),
        ("||1.50K|1K|1T", "1024 x cpus:1.5;mem:1GiB"),
        ("||4|2|500Mc", "2 x cpus:2;mem:1000MiB"),
        ("||4|1|0?", "1 x cpus:4"),
        ("||4|1|0n", "1 x cpus:4"),
    ] {
        let header = "JobID|Submit|ElapsedRaw|AllocTRES|ReqTRES|ReqCPUS|AllocNodes|ReqMem";
        let read = trace(format!("{header}\n7|100|60|{cells}")).unwrap();
        assert_eq!(rows(&read), [format!("unknown/unknown job 7 at 0ns for 60s: {expected} p0")]);
    }
}

#[test]
fn each_run_of_a_requeued_job_is_kept_once() {
    let read = trace(
        "JobID|User|Start|End|AllocTRES
1|LAB\\ann|100|110|cpu=1,mem=1G,node=1
1|LAB\\ann|120|150|cpu=1,mem=1G,node=1
1|LAB\\ann|120|150|cpu=1,mem=1G,node=1
2+1|bob|130|135|cpu=2,mem=1G,node=1
3|bob|130|120|cpu=2,mem=1G,node=1",
    )
    .unwrap();
    let expected = [
        "LAB_ann/LAB_ann job 1 at 0ns for 10s: 1 x cpus:1;mem:1GiB p0",
        "LAB_ann/LAB_ann job 1 at 20s for 30s: 1 x cpus:1;mem:1GiB p0",
        "bob/bob job 2+1 at 30s for 5s: 1 x cpus:2;mem:1GiB p0",
    ];
    assert_eq!(rows(&read), expected);
    let notes = [
        "further runs of a requeued or resized job, kept: 1",
        "jobs with an unknown run time, left out: 1",
        "jobs with no Submit, submitted at Eligible or Start: 3",
        "parts of heterogeneous jobs, which start independently: 1",
        "repeats of an earlier row, left out: 1",
        "users and accounts with a character that Allot does not allow, replaced by '_': 2",
    ];
    assert_eq!(read.notes, notes);
}

#[test]
fn a_bar_that_could_belong_to_either_of_two_columns_is_not_guessed() {
    let read = trace("JobID|JobName|Submit|ElapsedRaw|NCPUS|Comment\n1|a|0|5|1|\n2|a|7|0|5|1|");
    let read = read.unwrap();
    assert_eq!(rows(&read), ["unknown/unknown job 1 at 0ns for 5s: 1 x cpus:1 p0"]);
    let note = "rows with the separator in one of several columns of free text, left out: 1";
    assert!(read.notes.contains(&note.into()), "{:?}", read.notes);
}

#[test]
fn output_that_cannot_be_replayed_is_refused_with_the_command_to_run() {
    for (text, expected) in [
        (
            "JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|a|p|bio|1|FAILED|1:0",
            "lacks the columns Submit or Eligible or Start, Elapsed or",
        ),
        ("JobID  State ExitCode\n----- ------ --------\n1     FAILED      1:0", "fixed widths"),
        ("JobID|Submit|End|NCPUS\n1|0|5|1", "neither Start nor Elapsed"),
    ] {
        assert_refused(trace(text), expected);
        assert_refused(trace(text), COMMAND);
    }
}

#[test]
fn a_bad_value_is_named_by_line_and_column() {
    for (good, bad, expected) in [
        ("2024-02-28T23:00:00", "Ystday 23:00", "5 (Submit): found \"Ystday 23:00\": expected a t"),
        ("2024-02-28T", "2024-02-30T", "5 (Submit)"),
        ("1-00:00:00", "1-00:00", "8 (Elapsed): found \"1-00:00\": expected a duration"),
        ("1-00:00:00", "9999-00:00:00", "8 (Elapsed): found \"9999-00:00:00\": expected at most"),
        ("4Gn", "4Xn", "12 (ReqMem): found \"4Xn\": unknown unit"),
    ] {
        assert_refused(trace(SACCT.replace(good, bad)), &format!("line 2, column {expected}"));
    }
}
