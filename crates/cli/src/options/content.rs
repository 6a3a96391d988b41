//! The files and directories that tasks name by their hash, and uploading them.
//!
//! A template holds only the hash. So this module remembers where the process has read each one.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use allot_model::units::{MIB, format_size_rounded};
use allot_model::{ContentId, Invalid, TaskTemplate};
use allot_sdk::{Content, Operator, SecretOwner};
use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::client::output;
use crate::failure::escaped;

/// A smaller upload is not worth a line.
const SHOWN_FROM: u64 = MIB;
/// Without a terminal, the pause between two lines about one upload.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// One to upload, one to check that nothing has been removed meanwhile, and one to spare.
const ROUNDS: usize = 3;

static READ: Mutex<Vec<Content>> = Mutex::new(Vec::new());

/// Hashes a path only once, however many templates send it.
pub(super) fn read(path: &Path) -> Result<Content, Invalid> {
    let known = READ.lock().iter().find(|it| it.path() == path).cloned();
    known.map_or_else(|| Content::read(path).inspect(|it| READ.lock().push(it.clone())), Ok)
}

fn find(id: ContentId) -> Option<Content> {
    READ.lock().iter().find(|it| it.id() == id).cloned()
}

/// Refuses a task whose files alone would take it past its `disk`.
pub(super) fn check_disk(template: &TaskTemplate) -> Result<(), Invalid> {
    let stored = template.content().filter_map(find).map(|it| it.disk_bytes());
    let inline = template.files.iter().map(|file| file.content().len() as u64);
    let bytes: u64 = stored.chain(inline).sum();
    let disk = template.resources.amounts().disk_bytes();
    if disk == 0 || bytes <= disk {
        return Ok(());
    }
    let [bytes, disk] = [bytes, disk].map(format_size_rounded);
    let why =
        format!("the files that are sent take {bytes} of the task's {disk}; ask for more disk");
    Err(Invalid::new(why).about("disk"))
}

fn content_of<'a>(templates: impl IntoIterator<Item = &'a TaskTemplate>) -> BTreeSet<ContentId> {
    templates.into_iter().flat_map(TaskTemplate::content).collect()
}

/// Fails if [`upload`] would be refused for the owner's quota. It sends nothing.
pub async fn check_upload<'a>(
    operator: &Operator,
    owner: &SecretOwner,
    templates: impl IntoIterator<Item = &'a TaskTemplate>,
) -> anyhow::Result<()> {
    Ok(operator.missing_content(owner, &content_of(templates)).await.map(drop)?)
}

/// Uploads whatever these templates need and the masters lack, with progress on stderr unless
/// `quiet`. Templates without stored content cost no call. Submit them within five minutes.
pub async fn upload<'a>(
    operator: &Operator,
    owner: &SecretOwner,
    templates: impl IntoIterator<Item = &'a TaskTemplate>,
    quiet: bool,
) -> anyhow::Result<()> {
    let wanted = content_of(templates);
    for _ in 0..ROUNDS {
        let missing = operator.missing_content(owner, &wanted).await?;
        if missing.is_empty() {
            return Ok(());
        }
        for id in missing {
            let content = find(id).with_context(|| {
                format!("the masters do not have the content {id}, and no file here has it")
            })?;
            let mut meter = (!quiet && id.size >= SHOWN_FROM).then(|| Meter::start(&content));
            let show = |sent| meter.iter_mut().for_each(|meter| meter.show(sent));
            operator.write_content(owner, &content, show).await?;
        }
    }
    bail!("the masters remove these files as fast as they arrive; see their --keep-content")
}

/// Shows how far one upload is.
struct Meter {
    title: String,
    bar: Option<ProgressBar>,
    last_line: Instant,
}

impl Meter {
    fn start(content: &Content) -> Self {
        let size = content.id().size;
        let path = escaped(&content.path().to_string_lossy());
        let title = format!("allot: sending {path} ({})", format_size_rounded(size));
        let _ = output::note(&title);
        let style = ProgressStyle::with_template("{bar:30} {bytes}, {bytes_per_sec}, {eta} left");
        let style = style.ok().filter(|_| io::stderr().is_terminal());
        let bar = style.map(|style| ProgressBar::new(size).with_style(style));
        Self { title, bar, last_line: Instant::now() }
    }

    fn show(&mut self, sent: u64) {
        if let Some(bar) = &self.bar {
            bar.set_position(sent);
        } else if self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            let _ = output::note(format_args!("{}: {}", self.title, format_size_rounded(sent)));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
