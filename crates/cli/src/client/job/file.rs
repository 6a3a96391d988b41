//! Reads a job file into the `JobSpec` that the master takes.
//!
//! The keys that describe the task are in `options`, shared with `allot run`. Those of the job
//! itself are the fields of the structs here.

use std::path::Path;

use allot_model::Invalid;
use allot_proto::millis;
use allot_sdk::api;
use allot_sdk::api::job_spec::Kind as WireKind;
use serde::Deserialize;

use super::keys::{self, Key};
use crate::options::{InstanceVolume, TaskOptions, TimeSpan};
use crate::toml_file::{Document, TomlFile, keys_of};

#[derive(Deserialize)]
struct JobKeys {
    name: Option<String>,
    kind: Option<Kind>,
    count: Option<u64>,
    role: Option<String>,
    #[serde(default)]
    after: Vec<String>,
    backoff: Option<TimeSpan>,
    max_backoff: Option<TimeSpan>,
    #[serde(default)]
    instance_volumes: Vec<InstanceVolume>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Service,
    Batch,
    Cron,
}

#[derive(Deserialize)]
struct ServiceKeys {
    max_down: Option<u64>,
    #[serde(default)]
    stop_first: bool,
    min_healthy: Option<TimeSpan>,
    shutdown_delay: Option<TimeSpan>,
    #[serde(default)]
    update: UpdateKeys,
}

#[derive(Default, Deserialize)]
struct UpdateKeys {
    batch: Option<u64>,
    deadline: Option<TimeSpan>,
    max_failures: Option<u64>,
}

#[derive(Deserialize)]
struct BatchKeys {
    parallelism: Option<u64>,
    retries: Option<u32>,
    max_failed: Option<u64>,
}

#[derive(Deserialize)]
struct CronKeys {
    schedule: Option<String>,
    time_zone: Option<String>,
    overlap: Option<Overlap>,
    missed: Option<Missed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Overlap {
    Skip,
    Queue,
    Replace,
    Allow,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Missed {
    Run,
    Skip,
}

/// Every key, with the kinds of job that may have it.
fn known_keys() -> Vec<Key> {
    let names = |keys: &[&str]| Vec::from_iter(keys.iter().map(ToString::to_string));
    let update = keys_of::<UpdateKeys>().iter().map(|key| format!("update.{key}"));
    let all = &["service", "batch", "cron"][..];
    let groups = [
        (names(keys_of::<JobKeys>()), all),
        (TaskOptions::keys().collect(), all),
        (names(keys_of::<ServiceKeys>()), &["service"]),
        (update.collect(), &["service"]),
        (names(keys_of::<BatchKeys>()), &["batch", "cron"]),
        (names(keys_of::<CronKeys>()), &["cron"]),
    ];
    let key = |name: String, kinds| match name.as_str() {
        "after" => Key { name, kinds: &["service", "batch"] },
        "instance_volumes" => Key { name, kinds: &["service"] },
        "checkpoints" => Key { name, kinds: &["batch", "cron"] },
        _ => Key { name, kinds },
    };
    let groups = groups.into_iter();
    groups.flat_map(|(names, kinds)| names.into_iter().map(move |name| key(name, kinds))).collect()
}

pub struct JobFile {
    pub spec: api::JobSpec,
    file: TomlFile,
}

impl JobFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(TomlFile::read(path, "job file")?, &path.with_file_name(""))
    }

    fn parse(file: TomlFile, directory: &Path) -> anyhow::Result<Self> {
        let document = file.parse()?;
        keys::check(&document, &known_keys())?;
        let spec = spec(&document, directory)?;
        if let Err(why) = allot_jobs::check(&spec) {
            let place = why.field().and_then(|key| document.place(key));
            let located = format!("{}: {why}", place.as_ref().unwrap_or(&file.name));
            return Err(anyhow::Error::new(why).context(located));
        }
        drop(document);
        Ok(Self { spec, file })
    }

    /// Adds the file and line to an error from the master that is about one of the file's keys.
    pub fn locate(&self, error: allot_sdk::Error) -> anyhow::Error {
        if let allot_sdk::Error::Refused(refusal) = &error
            && let Some(key) = &refusal.field
            && let Some(place) = self.file.parse().ok().and_then(|document| document.place(key))
        {
            let located = format!("{place}: {error}");
            return anyhow::Error::new(error).context(located);
        }
        error.into()
    }
}

fn missing(document: &Document, key: &str, example: &str) -> anyhow::Error {
    let is_misplaced = document.get(&format!("health.{key}")).is_some();
    let place = if is_misplaced { " above [health], where it is the check's" } else { "" };
    document.error(key, format!("it is missing; add a line like {key} = {example}{place}"))
}

fn optional_millis(span: Option<TimeSpan>) -> Option<u64> {
    span.map(|span| millis(span.0))
}

fn spec(document: &Document, directory: &Path) -> anyhow::Result<api::JobSpec> {
    let JobKeys { name, kind, count, role, after, backoff, max_backoff, instance_volumes } =
        document.deserialize()?;
    let name = name.ok_or_else(|| missing(document, "name", "\"web\""))?;
    let kind = kind.ok_or_else(|| missing(document, "kind", "\"service\""))?;
    document
        .get("command")
        .or(document.get("image"))
        .ok_or_else(|| missing(document, "command", "[\"echo\", \"hello\"]"))?;
    let options = TaskOptions::from_file(document)?;
    let located = |why: Invalid| {
        let located = document.error(why.field().unwrap_or("command"), &why).to_string();
        anyhow::Error::new(why).context(located)
    };
    let template = options.template(directory).map_err(located)?;
    Ok(api::JobSpec {
        name,
        role: role.unwrap_or_default(),
        count: count.unwrap_or(1),
        priority: options.priority,
        task: Some(template.into()),
        constraints: options.constraints().map_err(located)?.into_iter().map(Into::into).collect(),
        after,
        kind: Some(match kind {
            Kind::Service => WireKind::Service(service(document)?),
            Kind::Batch => WireKind::Batch(batch(document)?),
            Kind::Cron => WireKind::Cron(cron(document)?),
        }),
        instance_volumes: instance_volumes.into_iter().map(|it| it.0).collect(),
        backoff_millis: optional_millis(backoff),
        max_backoff_millis: optional_millis(max_backoff),
    })
}

fn service(document: &Document) -> anyhow::Result<api::ServiceSpec> {
    let ServiceKeys { max_down, stop_first, min_healthy, shutdown_delay, update } =
        document.deserialize()?;
    let UpdateKeys { batch, deadline, max_failures } = update;
    Ok(api::ServiceSpec {
        max_down,
        stop_first,
        batch,
        min_healthy_millis: optional_millis(min_healthy),
        shutdown_delay_millis: optional_millis(shutdown_delay).unwrap_or(0),
        deadline_millis: optional_millis(deadline),
        max_failures: max_failures.unwrap_or(0),
    })
}

fn batch(document: &Document) -> anyhow::Result<api::BatchSpec> {
    let BatchKeys { parallelism, retries, max_failed } = document.deserialize()?;
    Ok(api::BatchSpec { parallelism, retries: retries.unwrap_or(0), max_failed })
}

fn cron(document: &Document) -> anyhow::Result<api::CronSpec> {
    let CronKeys { schedule, time_zone, overlap, missed } = document.deserialize()?;
    let overlap = match overlap {
        None | Some(Overlap::Skip) => api::cron_spec::Overlap::Skip,
        Some(Overlap::Queue) => api::cron_spec::Overlap::Queue,
        Some(Overlap::Replace) => api::cron_spec::Overlap::Replace,
        Some(Overlap::Allow) => api::cron_spec::Overlap::Allow,
    };
    Ok(api::CronSpec {
        schedule: schedule.ok_or_else(|| missing(document, "schedule", "\"30 2 * * *\""))?,
        time_zone: time_zone.unwrap_or_default(),
        overlap: overlap.into(),
        skip_missed: matches!(missed, Some(Missed::Skip)),
        run: Some(batch(document)?),
    })
}

#[cfg(test)]
mod tests {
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
                assert!(
                    line.contains('.') || error.contains("above the first [section]"),
                    "{error}"
                );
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
            allot_model::TaskTemplate::try_from(
                parse(&format!("{HEAD}{rest}")).unwrap().task.unwrap(),
            )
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
        assert_eq!(
            locate(Invalid::new("no such job").about("after")),
            "j.toml, line 4: no such job"
        );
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
            ("grace = 5", "line 4: grace: a duration needs a unit; write 5s or 5ms"),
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
            (
                "'health.tcp' = true",
                "line 4: unknown key \"health.tcp\"; it belongs under [health]",
            ),
            (
                "resources = 'mem:1'\nmem = 2",
                "line 5: mem: it is in resources too; keep one of the two",
            ),
        ] {
            let error = parse(&format!("{HEAD}{rest}")).unwrap_err();
            assert!(error.starts_with("j.toml, line ") && error.ends_with(message), "{error}");
        }
        assert!(
            parse("name = 'j'\nkind = 'servce'")
                .unwrap_err()
                .ends_with("did you mean \"service\"?")
        );
        assert!(parse("").unwrap_err().starts_with("j.toml: name: it is missing"));
    }
}
