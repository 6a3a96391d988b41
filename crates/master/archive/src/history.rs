//! Queries about ended tasks, their last output, and jobs' runs.

use allot_model::Invalid;
use allot_proto::v1::{
    HistoryFilter, ListHistoryResponse, ListRunsResponse, Page, PastRun, ReadOutputResponse,
    TaskView,
};
use prost::Message;
use rusqlite::OptionalExtension;

use crate::reader::Conditions;
use crate::retention::first_since;
use crate::task_row::{self, COLUMNS, TaskRow};
use crate::{Result, Snapshot, signed};

const PAGE_TASKS: usize = 5000;
const PAGE_RUNS: usize = 500;
/// Below the 4 MiB that most gRPC clients accept by default.
pub(crate) const PAGE_BYTES: usize = 3 << 20;
/// The most ids that an ambiguous name lists.
const SHOWN: usize = 6;

/// An ended task, and the number of its entry.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Found {
    pub number: u64,
    pub task: TaskView,
}

/// What an id, a name or a prefix stands for.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Lookup {
    None,
    One(Box<Found>),
    /// Some of their ids.
    Several(Vec<String>),
}

fn read_token(page: &Page) -> Result<Option<i64>> {
    let bad = |_| Invalid::new("the page token is not one from this listing");
    Ok((!page.token.is_empty()).then(|| page.token.parse()).transpose().map_err(bad)?)
}

fn page_size(page: &Page, most: usize) -> usize {
    if page.size == 0 { most } else { most.min(page.size as usize) }
}

/// Whether a task that is still live at `now` matches, by the rules for ended tasks.
pub fn matches_live(filter: &HistoryFilter, task: &TaskView, now: u64) -> bool {
    let is = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
    let part = |at| task.id.split('.').nth(at).and_then(|it| it.parse().ok());
    let beneath = task.role.strip_prefix(&filter.role).is_some_and(|it| it.starts_with('/'));
    let state = task.status.as_ref().map_or(0, |it| it.state);
    filter.since_unix_micros.is_none_or(|since| since <= now)
        && filter.until_unix_micros.is_none_or(|until| task.launched_unix_micros < until)
        && (is(&filter.role, &task.role) || beneath)
        && is(&filter.principal, &task.principal)
        && is(&filter.job, &task.job)
        && is(&filter.hostname, &task.hostname)
        && filter.index.is_none_or(|index| part(1) == Some(index))
        && filter.run.is_none_or(|run| part(2) == Some(run))
        && (filter.states.is_empty() || filter.states.contains(&state))
        && filter.reason == 0
        && filter.exit_code.is_none()
}

impl Snapshot {
    fn conditions(&self, filter: &HistoryFilter) -> Result<Conditions> {
        let HistoryFilter {
            since_unix_micros,
            until_unix_micros,
            role,
            principal,
            job,
            run,
            index,
            states,
            hostname,
            reason,
            exit_code,
        } = filter;
        let mut all = Conditions::default();
        if let Some(since) = since_unix_micros.map(signed) {
            all.add(format!("seq >= {} AND ended >= {since}", first_since(&self.db, since)?));
        }
        if let Some(until) = until_unix_micros.map(signed) {
            all.add(format!("ended - span < {until}"));
        }
        if !role.is_empty() {
            let name = "(SELECT CAST(body AS TEXT) FROM parts WHERE parts.id = role) || '/'";
            all.add_text(&format!("instr({name}, ?) = 1"), &format!("{role}/"));
        }
        if !principal.is_empty() {
            // A job has fewer tasks than its owner, so its index is the better one.
            let column = if job.is_empty() { "tenant" } else { "+tenant" };
            let tenant = "(SELECT id FROM tenants WHERE name = ? AND name NOT LIKE '/%')";
            all.add_text(&format!("{column} = {tenant}"), principal);
        }
        all.add_part(&self.db, "job", job)?;
        all.add_part(&self.db, "host", hostname)?;
        if run.or(*index).is_some() {
            // The id of a job's task is JOB.INDEX.RUN.TAG, and neither name has a dot.
            let [index, run] = [index, run].map(|it| it.map_or("*".into(), |it| it.to_string()));
            all.add_text("+id GLOB ?", &format!("{job}.{index}.{run}.*"));
        }
        if !states.is_empty() {
            all.add(format!(
                "state IN ({})",
                Vec::from_iter(states.iter().map(i32::to_string)).join(",")
            ));
        }
        if *reason != 0 {
            all.add(format!("reason = {reason}"));
        }
        if let Some(code) = exit_code {
            all.add(format!("exit_code = {code}"));
        }
        Ok(all)
    }

    fn each(
        &self,
        all: &Conditions,
        order: &str,
        mut each: impl FnMut(TaskRow) -> bool,
    ) -> Result<()> {
        let head = format!("{COLUMNS} FROM tasks");
        all.select(&self.db, [&head, order], |row, parts| Ok(each(task_row::read(row, parts)?)))
    }

    /// Calls `each` for the tasks that match, the latest first, until it returns false.
    pub(crate) fn each_latest(
        &self,
        filter: &HistoryFilter,
        mut each: impl FnMut(TaskView) -> bool,
    ) -> Result<()> {
        self.each(&self.conditions(filter)?, "ORDER BY seq DESC", |row| each(row.task))
    }

    /// One page of the ended tasks that match.
    pub fn history(
        &self,
        filter: &HistoryFilter,
        page: &Page,
        latest_first: bool,
    ) -> Result<ListHistoryResponse> {
        let mut all = self.conditions(filter)?;
        let (order, beyond) = if latest_first { ("DESC", "<=") } else { ("ASC", ">=") };
        if let Some(next) = read_token(page)? {
            all.add(format!("seq {beyond} {next}"));
        }
        let size = page_size(page, PAGE_TASKS);
        let mut answer = ListHistoryResponse::default();
        let mut bytes = 0;
        self.each(&all, &format!("ORDER BY seq {order} LIMIT {}", size + 1), |row| {
            if answer.tasks.len() == size || bytes >= PAGE_BYTES {
                answer.next_page_token = row.seq.to_string();
                return false;
            }
            bytes += row.task.encoded_len();
            answer.tasks.push(row.task);
            true
        })?;
        Ok(answer)
    }

    fn latest(&self, all: &Conditions) -> Result<Option<Found>> {
        let mut found = None;
        self.each(all, "ORDER BY seq DESC LIMIT 1", |TaskRow { seq, task, .. }| {
            found = Some(Found { number: seq as u64, task });
            false
        })?;
        Ok(found)
    }

    /// The latest task that had this id.
    pub fn task(&self, id: &str) -> Result<Option<Found>> {
        let mut all = Conditions::default();
        all.add_text("id = ?", id);
        self.latest(&all)
    }

    /// The task with this id, or else this name, or else the only id with this prefix.
    pub fn find(&self, text: &str) -> Result<Lookup> {
        let by_name = "SELECT DISTINCT id FROM tasks WHERE name = ?1 LIMIT ?2";
        // A name that begins its id is not stored again.
        let by_prefix = |suffix: &str| {
            format!(
                "SELECT DISTINCT id FROM tasks WHERE id >= ?1 || '{suffix}' \
                 AND id < ?1 || '{suffix}' || char(127) LIMIT ?2"
            )
        };
        let by_id = "SELECT DISTINCT id FROM tasks WHERE id = ?1 LIMIT ?2";
        for sql in [by_id, by_name, &by_prefix("."), &by_prefix("")] {
            let mut select = self.db.prepare_cached(sql)?;
            let ids = select.query_map((text, SHOWN as i64), |row| row.get(0))?;
            let ids: Vec<String> = ids.collect::<rusqlite::Result<_>>()?;
            match &ids[..] {
                _ if text.is_empty() => break,
                [] => {}
                [id] => {
                    return Ok(self.task(id)?.map_or(Lookup::None, |it| Lookup::One(it.into())));
                }
                _ => return Ok(Lookup::Several(ids)),
            }
        }
        Ok(Lookup::None)
    }

    /// The end of the output of the task with this entry, if it has failed and that was fetched.
    pub fn tail(&self, task: u64) -> Result<Option<ReadOutputResponse>> {
        let sql = "SELECT body FROM tails WHERE seq = ? AND body IS NOT NULL";
        let body: Option<Vec<u8>> =
            self.db.query_row(sql, [signed(task)], |row| row.get(0)).optional()?;
        Ok(body.map(|body| ReadOutputResponse::decode(&*body)).transpose()?)
    }

    /// Failed tasks whose output has yet to be fetched, with their tenants: up to `most` of each
    /// tenant's, from the entry that `from` gives for it.
    pub fn wanted_tails(
        &self,
        most: u32,
        from: impl Fn(&str) -> u64,
    ) -> Result<Vec<(String, Found)>> {
        let sql = "SELECT id, name FROM tenants WHERE EXISTS \
                   (SELECT 1 FROM tails WHERE tenant = tenants.id AND body IS NULL)";
        let mut select = self.db.prepare_cached(sql)?;
        let mut wanted = Vec::new();
        for tenant in select.query_map([], |row| <(i64, String)>::try_from(row))? {
            let (id, name) = tenant?;
            let mut all = Conditions::default();
            all.add(format!(
                "seq IN (SELECT seq FROM tails WHERE tenant = {id} AND body IS NULL AND seq >= {} \
                 ORDER BY seq LIMIT {most})",
                signed(from(&name))
            ));
            self.each(&all, "ORDER BY seq", |TaskRow { seq, task, .. }| {
                wanted.push((name.clone(), Found { number: seq as u64, task }));
                true
            })?;
        }
        Ok(wanted)
    }

    /// One page of a job's ended runs, the latest first. `job` is `NAME` or `OWNER/NAME`.
    pub fn runs(&self, job: &str, page: &Page) -> Result<ListRunsResponse> {
        let mut all = Conditions::default();
        let (owner, name) = job.split_once('/').unzip();
        all.add_text("job = ?", name.unwrap_or(job));
        if let Some(owner) = owner {
            all.add_text("tenant = (SELECT id FROM tenants WHERE name = ?)", owner);
        }
        all.add(format!("started <= {}", read_token(page)?.unwrap_or(i64::MAX)));
        let mut answer = ListRunsResponse::default();
        let mut bytes = 0;
        let sql = ["started, is_job_archived, body FROM runs", "ORDER BY started DESC"];
        all.select(&self.db, sql, |row, _| {
            let (started, is_job_archived, body) = <(i64, bool, Vec<u8>)>::try_from(row)?;
            if answer.runs.len() == page_size(page, PAGE_RUNS) || bytes >= PAGE_BYTES {
                answer.next_page_token = started.to_string();
                return Ok(false);
            }
            bytes += body.len();
            answer.runs.push(PastRun { is_job_archived, ..PastRun::decode(&*body)? });
            Ok(true)
        })?;
        Ok(answer)
    }
}
