//! A job file, as the description that the master takes.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use allot_model::units::{self, MIB};
use allot_model::{
    Command, Constraint, Enforcement, HealthCheck, Invalid, Probe, ResourceName, Resources, Rule,
    TaskSpec,
};
use allot_sdk::api;
use allot_sdk::api::cron_spec::Overlap;
use allot_sdk::api::job_spec::Kind;
use anyhow::anyhow;
use toml::de::DeValue;

use super::keys::{Keys, plain, whole};
use crate::run::files::{self, Sandbox};
use crate::toml_file::TomlFile;

pub struct JobFile {
    pub spec: api::JobSpec,
    name: String,
    places: BTreeMap<String, String>,
}

impl JobFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&TomlFile::read(path, "job file")?, &path.with_file_name(""))
    }

    fn parse(file: &TomlFile, directory: &Path) -> anyhow::Result<Self> {
        let table = file.parse()?;
        let keys = Keys::gather(file, &table)?;
        let job =
            Self { spec: spec(&keys, directory)?, name: file.name.clone(), places: keys.places() };
        allot_jobs::check(&job.spec)
            .map_err(|why| job.locate(&why).unwrap_or_else(|| anyhow!("{}: {why}", job.name)))?;
        Ok(job)
    }

    /// A refusal that begins with one of the file's keys, with that key's line.
    pub fn locate(&self, refusal: &impl ToString) -> Option<anyhow::Error> {
        let message = refusal.to_string();
        Some(anyhow!("{}: {message}", self.places.get(message.split_once(": ")?.0)?))
    }
}

fn required<T>(keys: &Keys, key: &str, value: Option<T>, example: &str) -> anyhow::Result<T> {
    let place = if keys.has(&format!("health.{key}")) {
        " above [health], where it is the check's"
    } else {
        ""
    };
    let why = format!("it is missing; add a line like {key} = {example}{place}");
    value.ok_or_else(|| keys.flaw(key, why))
}

fn spec(keys: &Keys, directory: &Path) -> anyhow::Result<api::JobSpec> {
    let name = required(keys, "name", keys.text("name")?, "\"web\"")?;
    let kind =
        required(keys, "kind", keys.word("kind", &["service", "batch", "cron"])?, "\"service\"")?;
    keys.check_kind(kind)?;
    Ok(api::JobSpec {
        name,
        role: keys.text("role")?.unwrap_or_default(),
        count: keys.get("count", whole)?.unwrap_or(1),
        priority: keys.get("priority", whole)?.unwrap_or(0),
        task: Some(task(keys, directory)?.into()),
        constraints: constraints(keys)?.into_iter().map(Into::into).collect(),
        after: keys.list("after", str::parse)?,
        kind: Some(match kind {
            "service" => Kind::Service(service(keys)?),
            "batch" => Kind::Batch(batch(keys)?),
            _ => Kind::Cron(cron(keys)?),
        }),
        backoff_millis: keys.millis("backoff")?,
        max_backoff_millis: keys.millis("max_backoff")?,
    })
}

fn service(keys: &Keys) -> anyhow::Result<api::ServiceSpec> {
    Ok(api::ServiceSpec {
        max_down: keys.get("max_down", whole)?,
        batch: keys.get("update.batch", whole)?,
        min_healthy_millis: keys.millis("min_healthy")?,
        deadline_millis: keys.millis("update.deadline")?,
        max_failures: keys.get("update.max_failures", whole)?.unwrap_or(0),
    })
}

fn batch(keys: &Keys) -> anyhow::Result<api::BatchSpec> {
    Ok(api::BatchSpec {
        parallelism: keys.get("parallelism", whole)?,
        retries: keys.get("retries", whole)?.unwrap_or(0),
        max_failed: keys.get("max_failed", whole)?,
    })
}

fn cron(keys: &Keys) -> anyhow::Result<api::CronSpec> {
    let overlap = match keys.word("overlap", &["skip", "queue", "replace", "allow"])? {
        Some("queue") => Overlap::Queue,
        Some("replace") => Overlap::Replace,
        Some("allow") => Overlap::Allow,
        _ => Overlap::Skip,
    };
    Ok(api::CronSpec {
        schedule: required(keys, "schedule", keys.text("schedule")?, "\"30 2 * * *\"")?,
        time_zone: keys.text("time_zone")?.unwrap_or_default(),
        overlap: overlap.into(),
        skip_missed: keys.word("missed", &["run", "skip"])? == Some("skip"),
        run: Some(batch(keys)?),
    })
}

fn constraints(keys: &Keys) -> anyhow::Result<Vec<Constraint>> {
    let mut all = keys.list("constraints", str::parse)?;
    let most =
        |value: &DeValue| NonZeroU32::new(whole(value)?).ok_or("it must be at least 1".to_string());
    for (attribute, most) in keys.table("max_per", most)? {
        all.push(
            Constraint::new(&attribute, Rule::MaxPer(most))
                .map_err(|why| keys.flaw("max_per", why))?,
        );
    }
    all.extend(keys.list("spread", |attribute| Constraint::new(attribute, Rule::Spread))?);
    Ok(all)
}

/// Checks the task after each part, so that a flaw gets the line that brought it.
fn task(keys: &Keys, directory: &Path) -> anyhow::Result<TaskSpec> {
    let mut task = TaskSpec::new("template".parse()?, resources(keys)?, Command::new(["true"]));
    let check =
        |key: &str, task: &TaskSpec| task.validate().map_err(|why: Invalid| keys.flaw(key, why));
    check(if keys.has("ports") { "ports" } else { "cpus" }, &task)?;
    task.command.argv =
        required(keys, "command", keys.command("command")?, "[\"echo\", \"hello\"]")?;
    (task.command.cwd, task.command.user) = (keys.text("cwd")?, keys.text("user")?);
    check("command", &task)?;
    task.command.env = keys.table("env", plain)?;
    check("env", &task)?;
    task.labels = keys.table("labels", plain)?;
    check("labels", &task)?;
    task.grace = keys.millis("grace")?.map_or(task.grace, Duration::from_millis);
    check("grace", &task)?;
    task.time_limit = keys.parsed("time_limit", units::parse_period)?;
    task.checkpoints = keys.switch("checkpoints")?;
    task.cpu_cap = keys.switch("cpu_cap")?;
    check("cpu_cap", &task)?;
    let limits: Vec<String> = keys.list("require", str::parse)?;
    if !limits.is_empty() {
        task.requires =
            limits.join(",").parse::<Enforcement>().map_err(|why| keys.flaw("require", why))?;
    }
    task.health = keys.has("health").then(|| health(keys).map(Box::new)).transpose()?;
    check("health", &task)?;

    let with_key = |key| move |why: anyhow::Error| keys.flaw(key, crate::failure::one_line(&why));
    let mut sandbox = Sandbox::new(keys.list("fetch", files::fetch)?, directory.into())
        .map_err(with_key("fetch"))?;
    task.files.clone_from(&sandbox.files);
    check("fetch", &task)?;
    let paths: Vec<String> = keys.list("files", str::parse)?;
    paths.iter().try_for_each(|path| sandbox.send(path)).map_err(with_key("files"))?;
    if task.command.cwd.is_none() {
        sandbox.send_program(&task.command.argv[0]).map_err(with_key("command"))?;
    }
    task.files = sandbox.files;
    check("files", &task).map(|()| task)
}

fn resources(keys: &Keys) -> anyhow::Result<Resources> {
    use ResourceName::{Cpus, Disk, Mem, Ports};
    let mut all: Resources = keys.parsed("resources", str::parse)?.unwrap_or_default();
    for (name, usual) in [(Cpus, 1000), (Mem, 512 * MIB), (Disk, 0), (ResourceName::gpus(), 0)] {
        let (given, listed) =
            (keys.parsed(name.as_str(), |text| name.parse_amount(text))?, all.amounts().get(&name));
        if listed == 0 {
            all = all.with_amount(&name, given.unwrap_or(usual));
        } else if given.is_some() {
            return Err(keys.flaw(name.as_str(), "it is in resources too; keep one of the two"));
        }
    }
    // A count, or the very ports.
    let with_ports = keys.get("ports", |value| match value {
        DeValue::Array(ports) => {
            let ports = ports.iter().map(|it| whole(it.get_ref()).map(|port: u16| port..=port));
            Ok(all.clone().with_ports(ports.collect::<Result<_, _>>()?))
        }
        count => Ok(all.clone().with_amount(&Ports, whole(count)?)),
    })?;
    Ok(with_ports.unwrap_or(all))
}

fn health(keys: &Keys) -> anyhow::Result<HealthCheck> {
    let port_index = keys.get("health.port", whole)?.unwrap_or(0);
    let mut check = HealthCheck::new(
        match (
            keys.command("health.command")?,
            keys.text("health.http")?,
            keys.switch("health.tcp")?,
        ) {
            (Some(argv), None, false) => Probe::Command(argv),
            (None, Some(path), false) => Probe::http(port_index, path),
            (None, None, true) => Probe::tcp(port_index),
            _ => {
                return Err(keys.flaw(
                    "health",
                    "give exactly one of http = \"/path\", tcp = true and command",
                ));
            }
        },
    );
    let span = |key, usual| anyhow::Ok(keys.millis(key)?.map_or(usual, Duration::from_millis));
    check.interval = span("health.interval", check.interval)?;
    check.timeout = span("health.timeout", check.timeout)?;
    check.start_period = span("health.start_period", check.start_period)?;
    check.max_failures = keys.get("health.max_failures", whole)?.unwrap_or(check.max_failures);
    Ok(check)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "name = 'j'\nkind = 'batch'\ncommand = ['true']\n";

    fn parse(text: &str) -> Result<api::JobSpec, String> {
        let file = TomlFile { name: "j.toml".into(), text: text.into() };
        JobFile::parse(&file, Path::new("/nowhere"))
            .map(|it| it.spec)
            .map_err(|why| why.to_string())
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
            TaskSpec::try_from(parse(&format!("{HEAD}{rest}")).unwrap().task.unwrap()).unwrap()
        };
        for rest in ["[env]\n\"mem\" = 1", "[env]\n'mem' = 1", "env = { mem = 1 }", "env.mem = 1"] {
            assert_eq!(task(rest).command.env["mem"], "1", "{rest}");
            assert_eq!(task(rest).resources, task("").resources);
        }
        assert_eq!(task("[env]\nUSER = 'me'\nGPUS = 2").command.env.len(), 2);
        assert_eq!(task("[labels]\nname = 'a'\nenv = 'prod'\nschedule = 'b'").labels.len(), 3);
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
