//! The Standard Workload Format of the Parallel Workloads Archive, version 2.2.

use allot_model::{Quantities, ResourceName};

use super::collect::{Job, Jobs, Notes};
use super::error::Fault;
use super::number::{self, Convention, SECONDS};
use super::{Trace, limits, text};

const FIELDS: usize = 18;

/// A field's number, counted from 1, and its name.
#[derive(Clone, Copy)]
struct Field(usize, &'static str);

const JOB: Field = Field(1, "job number");
const SUBMIT: Field = Field(2, "submit time");
const RUN_TIME: Field = Field(4, "run time");
const ALLOCATED: Field = Field(5, "allocated processors");
const USED_MEMORY: Field = Field(7, "used memory");
const REQUESTED: Field = Field(8, "requested processors");
const REQUESTED_MEMORY: Field = Field(10, "requested memory");
const STATUS: Field = Field(11, "status");
const USER: Field = Field(12, "user");
const PRECEDING: Field = Field(17, "preceding job");

/// The lines that hold more than a comment, without it.
fn job_lines(text: &str) -> impl Iterator<Item = (u64, &str)> {
    text::lines(text)
        .map(|(number, line)| (number, line.split([';', '#']).next().unwrap_or_default().trim()))
        .filter(|(_, line)| !line.is_empty())
}

/// Whether the text starts like SWF. It need not be valid, so that errors are reported as SWF's.
///
/// Other tables hold rows of numbers too. SWF has no header, has 18 fields, and shows itself by a
/// `;` comment or by a -1 for an unknown value.
pub(super) fn resembles(text: &str) -> bool {
    let is_number = |field: &&str| field.parse::<f64>().is_ok();
    let fields = |(_, line)| str::split_whitespace(line).take(FIELDS + 1).collect();
    let lines: Vec<Vec<&str>> = job_lines(text).take(5).map(fields).collect();
    lines.first().is_some_and(|first| first.iter().copied().filter(is_number).count() >= 12)
        && lines.iter().any(|fields| fields.len() == FIELDS)
        && (text.trim_start().starts_with(';') || lines.iter().any(|line| line.contains(&"-1")))
}

struct Line<'a> {
    number: u64,
    fields: &'a [&'a str],
}

impl Line<'_> {
    /// Reads a field, unless it is -1, which stands for unknown.
    fn known<T>(
        &self,
        Field(at, name): Field,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Fault> {
        let text = self.fields[at - 1];
        let read =
            number::normalise(text, Convention::Plain).and_then(|text| match text.parse::<f64>() {
                Ok(-1.0) => Ok(None),
                Ok(number) if number >= 0.0 => parse(&text).map(Some),
                _ => Err("expected a number from 0 up, or -1 for unknown".into()),
            });
        read.map_err(|why| {
            Fault::found(text, why).on_line(self.number).in_column(format!("{at} ({name})"))
        })
    }

    fn whole(&self, field: Field) -> Result<Option<u64>, Fault> {
        self.known(field, |text| number::count(text, u64::MAX))
    }

    /// Zero is treated as unknown.
    fn processors(&self, field: Field) -> Result<Option<u64>, Fault> {
        Ok(self.known(field, |text| number::count(text, limits::TASKS))?.filter(|&n| n > 0))
    }

    fn bytes(&self, field: Field) -> Result<Option<u64>, Fault> {
        let kilobytes = |text: &str| allot_model::units::parse_size(&format!("{text}KiB"));
        Ok(self.known(field, kilobytes)?.filter(|&bytes| bytes > 0))
    }
}

pub(super) fn trace(text: &str) -> Result<Trace, Fault> {
    text::check_line_lengths(text)?;
    let (mut jobs, mut notes) = (Jobs::default(), Notes::default());
    let mut fields = Vec::new();
    for (number, line) in job_lines(text) {
        fields.clear();
        fields.extend(line.split_whitespace());
        if fields.len() != FIELDS {
            let why = format!(
                "expected {FIELDS} fields with spaces between them, not {}; a comment starts with \
                 ';'",
                fields.len()
            );
            return Err(Fault::found(line, why).on_line(number));
        }
        if let Some(job) = job(&Line { number, fields: &fields }, &mut notes)? {
            jobs.add(job, &mut notes).map_err(|why| Fault::new(why).on_line(number))?;
        }
    }
    jobs.finish(notes)
}

fn job(line: &Line, notes: &mut Notes) -> Result<Option<Job>, Fault> {
    let name = match line.whole(JOB)? {
        Some(number) => format!("job {number}"),
        None => format!("line {}", line.number),
    };
    let submit = line.known(SUBMIT, |text| SECONDS.time(text))?;
    let duration = line.known(RUN_TIME, |text| SECONDS.duration(text))?;
    let (allocated, requested) = (line.processors(ALLOCATED)?, line.processors(REQUESTED)?);
    let (asked, used) = (line.bytes(REQUESTED_MEMORY)?, line.bytes(USED_MEMORY)?);
    let user = line.whole(USER)?;

    let is_part = matches!(line.whole(STATUS)?, Some(2..=4));
    let (Some(submit), Some(duration), Some(count), false) =
        (submit, duration, allocated.or(requested), is_part)
    else {
        notes.add(match (submit, duration) {
            _ if is_part => "lines for a part of a job's run (status 2, 3 or 4), left out",
            (None, _) => "jobs with an unknown submit time, left out",
            (_, None) => "jobs with an unknown run time, left out",
            _ => "jobs with an unknown number of processors, left out",
        });
        return Ok(None);
    };
    let follows = line.whole(PRECEDING)?.is_some_and(|job| job > 0);
    notes.add_each([
        (count > 1, "jobs of several processors, run as one-cpu tasks that start independently"),
        (allocated.is_none(), "jobs with no allocated processors, given those they requested"),
        (asked.is_none() && used.is_some(), "jobs with no requested memory, given what they used"),
        (asked.or(used).is_none(), "jobs whose memory is unknown, given none"),
        (user.is_none(), "jobs whose user is unknown, given to the tenant \"unknown\""),
        (follows, "jobs that follow another, submitted at their recorded time"),
    ]);
    let tenant = user.map_or_else(|| "unknown".into(), |user| format!("user-{user}"));
    let shape = [(ResourceName::Cpus, 1000), (ResourceName::Mem, asked.or(used).unwrap_or(0))];
    Ok(Some(Job {
        tenant: tenant.parse().map_err(Fault::new)?,
        role: None,
        name,
        submit,
        duration,
        count,
        shape: Quantities::from_iter(shape).into(),
        priority: 0,
    }))
}
