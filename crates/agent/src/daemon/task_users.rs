//! Keeps the task users current while the agent runs. A thread of its own reads the configuration
//! file and the machine's directory, and hands each new [`Users`] to the driver.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tracing::{info, warn};

use crate::daemon::config::ConfigFile;
use crate::host::condition::{Conditions, one_line};
use crate::host::users::look_up::{Entries, LookUp, Nss};
use crate::host::users::{CurrentUsers, User, Users};
use crate::sandbox::data_dir::DataDir;
use crate::{Config, Error};

const FILE_INTERVAL: Duration = Duration::from_secs(1);
/// A directory service such as LDAP gives no sign of a change, and every agent asks it.
const DIRECTORY_INTERVAL: Duration = Duration::from_secs(60);
const ACCOUNT_FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];

/// The keys of the agent's condition.
const USERS: &str = "task users";
const FILE: &str = "configuration file";

/// Looks the users up for the first time. An agent that cannot change the user has no look-up.
pub(crate) fn look_up(config: &Config) -> Result<Option<LookUp>, Error> {
    if nix::unistd::geteuid().is_root() && !config.embedded {
        return Ok(Some(LookUp::first(Entries::new(config.task_users.clone())?, &Nss)?));
    }
    if config.task_users != Config::new("").task_users {
        warn!("--task-users is ignored: only an agent run by root can change the user");
    }
    Ok(None)
}

/// The thread ends once the result and its clones have been dropped.
pub(crate) fn follow(
    look_up: Option<LookUp>,
    config: &Config,
    dir: &DataDir,
    conditions: &Conditions,
) -> Result<CurrentUsers, Error> {
    let Some(look_up) = look_up else {
        return Ok(watch::channel(Arc::new(Users::own(config.embedded))).1);
    };
    look_up.users.permitted().for_each(|user| warn_of_obstacle(dir, user));
    let (sender, current) = watch::channel(Arc::new(look_up.users.clone()));
    let follower = Follower {
        look_up,
        // A pipe can be read only once.
        file: config.file.clone().filter(|file| file.path.is_file()),
        dir: dir.clone(),
        conditions: conditions.clone(),
        sender,
    };
    follower.report_problems();
    (std::thread::Builder::new().name("task-users".into()).spawn(|| follower.run()))
        .map_err(Error::io("start a thread to follow", ACCOUNT_FILES[0].as_ref()))?;
    Ok(current)
}

struct Follower {
    look_up: LookUp,
    file: Option<ConfigFile>,
    dir: DataDir,
    conditions: Conditions,
    sender: watch::Sender<Arc<Users>>,
}

impl Follower {
    fn run(mut self) {
        let mut accounts = ACCOUNT_FILES.map(|path| WatchedFile::new(path.into()));
        let mut config = self.file.as_ref().map(|file| WatchedFile::new(file.path.clone()));
        let mut looked_up_at = Instant::now();
        while !self.sender.is_closed() {
            std::thread::sleep(FILE_INTERVAL);
            let mut is_due = looked_up_at.elapsed() >= DIRECTORY_INTERVAL;
            accounts.iter_mut().for_each(|file| is_due |= file.has_changed());
            if config.as_mut().is_some_and(WatchedFile::has_changed) {
                self.read_entries();
                is_due = true;
            }
            if is_due {
                self.look_up.repeat(&Nss);
                looked_up_at = Instant::now();
                self.publish();
            }
        }
    }

    fn read_entries(&mut self) {
        let Some(file) = &self.file else { return };
        let read = (file.read_task_users)();
        let warning = match read.and_then(|it| Entries::new(it).map_err(|why| why.to_string())) {
            Ok(entries) => {
                self.look_up.entries = entries;
                None
            }
            Err(why) => {
                // This may quote the file, so it is not for everyone who can list agents.
                warn!("{why}");
                let path = file.path.display();
                Some(format!("{path} is invalid, so task-users is unchanged; see the agent's log"))
            }
        };
        self.conditions.warn(FILE, warning);
    }

    fn publish(&self) {
        self.report_problems();
        let users = &self.look_up.users;
        let before = self.sender.borrow().clone();
        if *before == *users {
            return;
        }
        let earlier_names = before.reported();
        for user in users.permitted().filter(|user| !earlier_names.contains(&user.name)) {
            info!("tasks may now run as {}", one_line(&user.name));
            warn_of_obstacle(&self.dir, user);
        }
        for name in earlier_names.difference(&users.reported()) {
            info!("new tasks may no longer run as {}", one_line(name));
        }
        self.sender.send_replace(Arc::new(users.clone()));
    }

    fn report_problems(&self) {
        let problems = &self.look_up.problems;
        let warning = problems.first().map(|first| match problems.len() - 1 {
            0 => format!("task users: {first}"),
            more => format!("task users: {first} (and {more} more)"),
        });
        self.conditions.warn(USERS, warning);
        self.conditions.set_aside(USERS, self.look_up.why_no_default());
    }
}

/// A file's inode, size and time of change. `None` if it is missing.
type Stamp = Option<(u64, u64, i64, i64)>;

fn stamp(path: &Path) -> Stamp {
    fs::metadata(path).ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
}

struct WatchedFile {
    path: PathBuf,
    seen: Stamp,
    /// It starts as changed, since it may have been written after the agent first read it.
    is_unread: bool,
}

impl WatchedFile {
    fn new(path: PathBuf) -> Self {
        Self { seen: stamp(&path), path, is_unread: true }
    }

    /// A change counts once the file is the same at two calls in a row. Until then it may be half
    /// written.
    fn has_changed(&mut self) -> bool {
        let now = stamp(&self.path);
        if std::mem::replace(&mut self.seen, now) != now {
            self.is_unread = true;
            return false;
        }
        std::mem::take(&mut self.is_unread)
    }
}

fn warn_of_obstacle(dir: &DataDir, user: &User) {
    if let Some(obstacle) = user.credentials.as_ref().and_then(|user| dir.obstacle_for(user)) {
        let name = &user.name;
        let obstacle = obstacle.display();
        warn!(
            "user {name} may not pass through {obstacle}: its tasks start in their sandboxes, but \
             cannot use $ALLOT_SANDBOX or $HOME, and get no $TMPDIR; run `chmod o+x {obstacle}`, \
             or move --data-dir"
        );
    }
}
