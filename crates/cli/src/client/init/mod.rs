//! `allot init`: the directory with a cluster's CA, its masters' credentials and its first token.

mod authority;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use allot_master::{
    ADMIN_HASHES_FILE, CA_FILE, CERTIFICATE_FILE, KEY_FILE, PEER_TOKEN_FILE, SECRETS_KEY_FILE,
    admin_line, new_secrets_key, secrets_key_of,
};
use allot_proto::{
    Hash, Masters, Token, certificates_in, host_of, pin_of, read_public, read_secret,
};
use anyhow::{Context, ensure};
use rcgen::KeyPair;
use rustls::pki_types::ServerName;

use self::authority::Authority;
use super::output;
use crate::config_file::write_private;
use crate::daemon::values;

const CA_KEY_FILE: &str = "ca.key";
const ADMIN_FILE: &str = "admin.toml";
const MASTERS_FILE: &str = "masters.list";

const EXAMPLES: &str = "\
Examples:
  allot init cluster --masters m1.example.com,m2.example.com,m3.example.com
  allot init cluster --renew                       new certificates for every master
  allot init cluster --renew --masters 10.0.0.4    credentials for one more master
  allot init cluster --new-admin
  allot init cluster --masters m1.example.com --ca company-root.pem";

/// Make a CA, the masters' credentials and an admin token
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A new or empty directory; with --renew or --new-admin, one that init has made
    #[arg(value_parser = values::directory)]
    dir: PathBuf,
    /// Each master's HOST[:PORT], as agents and clients will dial it
    #[arg(long, value_name = "HOST,...", required_unless_present_any = ["renew", "new_admin"])]
    masters: Option<Masters>,
    /// Sign new certificates with the same CA, for --masters or else for all
    #[arg(long, conflicts_with = "new_admin")]
    renew: bool,
    /// Make another admin token, to replace a lost one
    #[arg(long)]
    new_admin: bool,
    /// Your own CA's certificate, in PEM; you then add each master's cert.pem and key.pem
    #[arg(long, value_name = "FILE", conflicts_with_all = ["renew", "new_admin"])]
    ca: Option<PathBuf>,
    /// How long the masters' certificates last
    #[arg(long, value_name = "N", default_value = "730", conflicts_with_all = ["ca", "new_admin"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=3650))]
    days: u32,
}

/// The files to write, by relative path. Nothing is written until all of them are ready.
type Plan = Vec<(PathBuf, Vec<u8>)>;

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (plan, steps) = match &args.masters {
        _ if args.renew => renew(args)?,
        Some(masters) if !args.new_admin => create_cluster(args, masters)?,
        _ => new_admin(args)?,
    };
    for (path, bytes) in plan {
        let path = args.dir.join(path);
        write_private(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;
    }
    output::line(steps)
}

/// Masters on one host share a directory.
fn hosts(masters: &Masters) -> anyhow::Result<BTreeSet<&str>> {
    let hosts: BTreeSet<_> = masters.addresses().iter().map(|it| host_of(it)).collect();
    for &host in &hosts {
        let is_unspecified = host.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_unspecified());
        ensure!(
            ServerName::try_from(host).is_ok() && !is_unspecified,
            "--masters: {host:?} is not a name or address that a client could dial"
        );
    }
    Ok(hosts)
}

fn listed(dir: &Path, hosts: &BTreeSet<&str>) -> String {
    hosts.iter().map(|host| format!("\n     {}", dir.join(host).display())).collect()
}

fn first_pin(pem: &[u8], path: &Path) -> anyhow::Result<Hash> {
    pin_of(&certificates_in(pem, path)?[0])
        .with_context(|| format!("{} is not an X.509 v3 certificate", path.display()))
}

fn admin_config(masters: &Masters, token: &Token) -> (PathBuf, Vec<u8>) {
    let text = format!(
        "# Whoever reads this file controls the cluster.\nmaster = \"{masters}\"\ntoken = \"{}\"\n",
        token.reveal()
    );
    (ADMIN_FILE.into(), text.into())
}

fn create_cluster(args: &Args, masters: &Masters) -> anyhow::Result<(Plan, String)> {
    let dir = args.dir.display();
    let hosts = hosts(masters)?;
    ensure!(
        !fs::read_dir(&args.dir).is_ok_and(|mut entries| entries.next().is_some()),
        "{dir} is not empty, and is left as it is; name a new directory, or use --renew or \
         --new-admin"
    );
    let (authority, ca) = match &args.ca {
        Some(path) => (None, read_public(path)?),
        None => {
            let authority = Authority(KeyPair::generate()?);
            let certificate = authority.certificate()?;
            (Some(authority), certificate.into())
        }
    };
    let origin = args.ca.as_deref().unwrap_or(CA_FILE.as_ref());
    ensure!(
        !String::from_utf8_lossy(&ca).contains("PRIVATE KEY-----"),
        "{} holds a private key, which must not go to the masters; give only the certificate",
        origin.display()
    );
    let admin = Token::generate().with_pin(Some(first_pin(&ca, origin)?));
    let peer = Token::generate().reveal() + "\n";
    let secrets_key = new_secrets_key();
    let mut plan = vec![
        (CA_FILE.into(), ca.clone()),
        (MASTERS_FILE.into(), format!("{masters}\n").into()),
        admin_config(masters, &admin),
    ];
    plan.extend(authority.iter().map(|it| (CA_KEY_FILE.into(), it.0.serialize_pem().into())));
    for host in &hosts {
        let own = Path::new(host);
        plan.push((own.join(CA_FILE), ca.clone()));
        plan.push((own.join(PEER_TOKEN_FILE), peer.clone().into()));
        plan.push((own.join(SECRETS_KEY_FILE), secrets_key.clone().into()));
        plan.push((own.join(ADMIN_HASHES_FILE), admin_line(&admin).into()));
        if let Some(authority) = &authority {
            certify(args, authority, host, &mut plan)?;
        }
    }
    let own_part = match authority {
        Some(_) => format!(
            "Keep {dir} safe and off the masters: its {CA_KEY_FILE} renews the certificates, \
             which last {} days.",
            args.days
        ),
        None => format!(
            "Before that, put {CERTIFICATE_FILE} (the master's certificate, then any intermediate \
             ones) and {KEY_FILE} (mode 600) into each master's directory."
        ),
    };
    let peers =
        if masters.addresses().len() > 1 { format!(" --peers {masters}") } else { String::new() };
    let steps = format!(
        "made {dir}. Next:\n\
         1. Copy to each master its own directory, for only the master's user to read:{}\n\
         2. Start each master:\n     allot-master --data-dir DIR --listen 0.0.0.0:PORT --credentials ITS_DIRECTORY{peers}\n\
         3. Become the admin:\n     allot login {}\n\
         4. Make a join token, and start each agent with it within 24 hours:\n     \
         (umask 077; allot token create agents --kind agent > agent.token)\n     \
         allot-agent --data-dir DIR --master {masters} --token-file agent.token\n{own_part}",
        listed(&args.dir, &hosts),
        args.dir.join(ADMIN_FILE).display(),
    );
    Ok((plan, steps))
}

/// Signs a master's certificate. An existing key is kept, so that a renewal changes only one file.
fn certify(args: &Args, authority: &Authority, host: &str, plan: &mut Plan) -> anyhow::Result<()> {
    let own = Path::new(host);
    let key = match args.dir.join(own).join(KEY_FILE) {
        path if path.exists() => read_key(&path)?,
        _ => {
            let key = KeyPair::generate()?;
            plan.push((own.join(KEY_FILE), key.serialize_pem().into()));
            key
        }
    };
    plan.push((own.join(CERTIFICATE_FILE), authority.sign(host, &key, args.days)?.into()));
    Ok(())
}

fn read_key(path: &Path) -> anyhow::Result<KeyPair> {
    let key = KeyPair::from_pem(&String::from_utf8_lossy(&read_secret(path)?));
    key.ok().with_context(|| format!("{} is not a private key in PEM", path.display()))
}

/// A directory that an earlier `allot init` has made.
struct ExistingDir {
    /// The masters listed there, and those on the command line.
    masters: Masters,
    ca: Vec<u8>,
    /// A master's directory, with the files that all masters share.
    sample: PathBuf,
}

impl ExistingDir {
    fn read(args: &Args) -> anyhow::Result<Self> {
        let dir = args.dir.display();
        let list = args.dir.join(MASTERS_FILE);
        let text = read_public(&list)
            .with_context(|| format!("{dir} is not a directory that `allot init` has made"))?;
        let known: Masters =
            String::from_utf8_lossy(&text).parse().with_context(|| list.display().to_string())?;
        let given = args.masters.iter().flat_map(Masters::addresses);
        let added = given.filter(|it| !known.addresses().contains(it));
        let masters: Masters =
            known.addresses().iter().chain(added).cloned().collect::<Vec<_>>().join(",").parse()?;
        let sample = (hosts(&masters)?.iter().map(|host| args.dir.join(host)))
            .find(|it| it.join(PEER_TOKEN_FILE).exists())
            .with_context(|| {
                format!("{dir} has no master's directory left; copy one back from a master")
            })?;
        Ok(Self { masters, ca: read_public(&args.dir.join(CA_FILE))?, sample })
    }

    /// The cluster's key for secrets. Release 0.1 made no such file, and a master without one
    /// derives its key from the peer token.
    fn secrets_key(&self, dir: &Path) -> anyhow::Result<Vec<u8>> {
        let hosts = hosts(&self.masters)?;
        let mut files = hosts.iter().map(|host| dir.join(host).join(SECRETS_KEY_FILE));
        if let Some(path) = files.find(|path| path.exists()) {
            return Ok(read_public(&path)?);
        }
        let peer = read_public(&self.sample.join(PEER_TOKEN_FILE))?;
        Ok(secrets_key_of(&String::from_utf8_lossy(&peer).parse()?).into())
    }
}

fn renew(args: &Args) -> anyhow::Result<(Plan, String)> {
    let existing = ExistingDir::read(args)?;
    let key_path = args.dir.join(CA_KEY_FILE);
    let authority = key_path.exists().then(|| read_key(&key_path).map(Authority)).transpose()?;
    if let Some(authority) = &authority {
        let name = authority.name();
        let has_name = |der: &[u8]| der.windows(name.len()).any(|it| it == name.as_bytes());
        let all = certificates_in(&existing.ca, &args.dir.join(CA_FILE))?;
        ensure!(
            all.iter().any(|it| pin_of(it) == Some(authority.pin()) && has_name(it)),
            "{} is not the key that `allot init` made for {CA_FILE}",
            key_path.display()
        );
    }
    let hosts = hosts(args.masters.as_ref().unwrap_or(&existing.masters))?;
    let mut plan = Plan::new();
    for host in &hosts {
        for name in [CA_FILE, PEER_TOKEN_FILE, ADMIN_HASHES_FILE] {
            if !args.dir.join(host).join(name).exists() {
                plan.push((Path::new(host).join(name), read_public(&existing.sample.join(name))?));
            }
        }
        if !args.dir.join(host).join(SECRETS_KEY_FILE).exists() {
            plan.push((Path::new(host).join(SECRETS_KEY_FILE), existing.secrets_key(&args.dir)?));
        }
        if let Some(authority) = &authority {
            certify(args, authority, host, &mut plan)?;
        }
    }
    ensure!(
        !plan.is_empty(),
        "there is no {}; with a CA of your own, replace each master's {CERTIFICATE_FILE} and \
         {KEY_FILE} yourself",
        key_path.display()
    );
    plan.push((MASTERS_FILE.into(), format!("{}\n", existing.masters).into()));
    let listed = listed(&args.dir, &hosts);
    let steps = match authority {
        Some(_) => format!(
            "signed certificates for {} days in:{listed}\nCopy each {CERTIFICATE_FILE} to its master, which needs no restart. A new master needs its whole directory.",
            args.days
        ),
        None => format!(
            "there is no {CA_KEY_FILE}, so put {CERTIFICATE_FILE} and {KEY_FILE} from your own CA \
             into:{listed}"
        ),
    };
    Ok((plan, steps))
}

fn new_admin(args: &Args) -> anyhow::Result<(Plan, String)> {
    let existing = ExistingDir::read(args)?;
    let admin = Token::generate().with_pin(Some(first_pin(&existing.ca, &args.dir.join(CA_FILE))?));
    let mut plan = Plan::new();
    let config = args.dir.join(ADMIN_FILE);
    if config.exists() {
        plan.push((format!("admin-before-{}.toml", admin.id()).into(), read_public(&config)?));
    }
    let mut hosts = hosts(&existing.masters)?;
    hosts.retain(|host| args.dir.join(host).exists());
    for host in &hosts {
        let path = Path::new(host).join(ADMIN_HASHES_FILE);
        let old = read_public(&args.dir.join(&path))?;
        plan.push((path, [old.trim_ascii_end(), b"\n", admin_line(&admin).as_bytes()].concat()));
    }
    plan.push(admin_config(args.masters.as_ref().unwrap_or(&existing.masters), &admin));
    let steps = format!(
        "made admin token {} in {}. Next:\n\
         1. Copy {ADMIN_HASHES_FILE} to each master, and restart them one at a time:{}\n\
         2. Run `allot login {}`.\n\
         3. Revoke the lost token, with `allot token list` and `allot token revoke ID`.",
        admin.id(),
        config.display(),
        listed(&args.dir, &hosts),
        config.display(),
    );
    Ok((plan, steps))
}
