//! The job history that Slurm's `sacct --parsable2` prints: decides which rows become jobs.

mod allocation;
mod value;

use std::collections::HashMap;
use std::str::FromStr;
use std::time::Duration;

use allot_model::Invalid;

use super::collect::{Job, Jobs, Notes};
use super::error::Fault;
use super::number::SECONDS;
use super::table::{self, Row, Schema, Table};
use super::{Trace, limits, text};

const REMEDY: &str = "export the jobs with: SLURM_TIME_FORMAT=%s sacct --allusers --allocations \
    --duplicates --parsable2 --starttime=now-30days \
    --format=JobID,User,Account,Submit,Start,End,Elapsed,State,AllocTRES";

static JOBS: Schema = Schema {
    what: "sacct's output",
    required: &[
        "JobID or JobIDRaw",
        "Submit or Eligible or Start",
        "Elapsed or ElapsedRaw or End",
        "AllocTRES or AllocCPUS or NCPUS or ReqTRES or ReqCPUS",
    ],
    optional: &["User", "Account", "State", "NNodes", "AllocNodes", "ReqMem"],
    textual: &[
        "JobID",
        "JobIDRaw",
        "Submit",
        "Eligible",
        "Start",
        "End",
        "Elapsed",
        "AllocTRES",
        "ReqTRES",
        "User",
        "Account",
        "State",
        "ReqMem",
    ],
};

/// Headings that another scheduler's table is unlikely to have.
const SLURM_ONLY: [&str; 7] =
    ["JobIDRaw", "ElapsedRaw", "AllocCPUS", "AllocNodes", "AllocTRES", "ReqCPUS", "ReqTRES"];

/// Columns of text that people chose. sacct does not escape a `|` or a quote in them.
const FREE_TEXT: [&str; 9] = [
    "JobName",
    "Comment",
    "AdminComment",
    "SystemComment",
    "Constraints",
    "Extra",
    "Licenses",
    "SubmitLine",
    "WorkDir",
];

/// Whether the text has sacct's header. It need not be usable, so that errors give [`REMEDY`].
pub(super) fn resembles(text: &str) -> bool {
    let is_padded = underline(text).is_some();
    table::first_lines(text).any(|(_, line)| {
        let words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
        let columns: Vec<_> = words.filter_map(|word| JOBS.column(word)).collect();
        let has_layout = columns.contains(&"JobID") && (line.contains('|') || is_padded);
        columns.len() > 1 && (has_layout || columns.iter().any(|name| SLURM_ONLY.contains(name)))
    })
}

/// The number of the line of dashes that sacct prints below a header of fixed-width columns.
fn underline(text: &str) -> Option<u64> {
    let is_dashes = |line: &str| line.contains("- -") && line.trim_matches(['-', ' ']).is_empty();
    table::first_lines(text).find(|(_, line)| is_dashes(line)).map(|(number, _)| number)
}

fn table(text: &str) -> Result<Table<'_>, Fault> {
    text::check_line_lengths(text)?;
    let table = Table::find(text, &[&JOBS]).map_err(|fault| match underline(text) {
        Some(line) => Fault::new("its columns have fixed widths, in which sacct cuts values short")
            .on_line(line),
        None => fault,
    })?;
    if !["Elapsed", "ElapsedRaw", "Start"].iter().any(|name| table.has(name)) {
        return Err(Fault::new("it has End, but neither Start nor Elapsed"));
    }
    Ok(table.with_free_text(b'|', &FREE_TEXT))
}

pub(super) fn trace(text: &str) -> Result<Trace, Fault> {
    let table = table(text).map_err(|fault| fault.with_remedy(REMEDY))?;
    let mut jobs = Jobs::default();
    let mut notes = Notes::default();
    let mut runs_by_id: HashMap<String, Vec<Run>> = HashMap::new();
    table.rows(&mut notes, |row, notes| {
        let id_column = if table.has("JobID") { "JobID" } else { "JobIDRaw" };
        let id = row.get(id_column, value::job_id)?;
        if id.contains('.') {
            notes.add("job steps, left out because their job's row covers them");
            return Ok(());
        }
        let Some(run) = run(row, &id, notes)? else { return Ok(()) };
        let earlier = runs_by_id.entry(id.clone()).or_default();
        if earlier.contains(&run) {
            notes.add("repeats of an earlier row, left out");
            return Ok(());
        }
        let is_rerun = !earlier.is_empty();
        earlier.push(run);
        let Some((count, shape)) = allocation::tasks(row, notes)? else { return Ok(()) };
        let account = name(row, "Account", notes)?;
        let user = match name(row, "User", notes)? {
            Some(user) => Some(user),
            None => name(row, "Account", &mut Notes::default())?,
        };
        notes.add_each([
            (is_rerun, "further runs of a requeued or resized job, kept"),
            (id.contains('+'), "parts of heterogeneous jobs, which start independently"),
            (row.text("Submit").is_empty(), "jobs with no Submit, submitted at Eligible or Start"),
            (user.is_none(), "jobs whose user is unknown, given to the tenant \"unknown\""),
        ]);
        let job = Job {
            tenant: user.map_or_else(|| "unknown".parse(), Ok).map_err(Fault::new)?,
            role: account,
            name: format!("job {id}"),
            submit: run.submit,
            duration: run.duration,
            count,
            shape,
            priority: 0,
        };
        jobs.add(job, notes).map_err(|why| Fault::new(why).on_line(row.line))
    })?;
    jobs.finish(notes)
}

/// One finished run of a job. Exports of adjoining periods both list a run that spans them.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Run {
    submit: i64,
    start: Option<i64>,
    duration: Duration,
}

/// `None`, with a note that says why, if the row is not a finished run.
fn run(row: &Row, id: &str, notes: &mut Notes) -> Result<Option<Run>, Fault> {
    let time = |name| row.optional(name, value::time).map(Option::flatten);
    let start = time("Start")?;
    let end = time("End")?;
    let submit = time("Submit")?.or(time("Eligible")?).or(start);
    let between = start.zip(end).and_then(|(start, end)| u64::try_from(end - start).ok());
    let duration = (row.optional("ElapsedRaw", |text| SECONDS.duration(text))?)
        .or(row.optional("Elapsed", value::elapsed)?.flatten())
        .or(between.map(Duration::from_micros).filter(|&span| span <= limits::DURATION));

    // A state may have more words, as in `CANCELLED by 1`.
    let state = row.text("State").split(' ').next().unwrap_or_default().to_ascii_uppercase();
    // Older versions give a job that was cancelled in the queue a Start equal to its End.
    let got_nothing = duration == Some(Duration::ZERO)
        && (state.starts_with("CANCELLED") || row.text("AllocCPUS") == "0");
    let never_started = got_nothing
        || state == "PENDING"
        || id.contains('[')
        || (start.is_none() && !row.text("Start").is_empty());
    let is_running = matches!(state.as_str(), "RUNNING" | "SUSPENDED")
        || (end.is_none() && !row.text("End").is_empty());
    notes.add(match (submit, duration) {
        _ if never_started => "jobs that never started, left out",
        _ if is_running => "jobs that were still running, left out",
        (None, _) => "jobs with an unknown submit time, left out",
        (_, None) => "jobs with an unknown run time, left out",
        (Some(submit), Some(duration)) => return Ok(Some(Run { submit, start, duration })),
    });
    Ok(None)
}

/// A user or an account. Slurm allows more characters than Allot does, as in `LAB\ann`.
fn name<T>(row: &Row, column: &str, notes: &mut Notes) -> Result<Option<T>, Fault>
where
    T: FromStr<Err = Invalid>,
{
    let is_foreign = |c: char| !c.is_ascii_alphanumeric() && !"._-@".contains(c);
    if row.text(column).contains(is_foreign) {
        notes.add("users and accounts with a character that Allot does not allow, replaced by '_'");
    }
    row.optional(column, |text| text.replace(is_foreign, "_").parse())
}
