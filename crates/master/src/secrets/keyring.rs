//! The keys that encrypt secrets and sign tasks' discovery tokens, and the files that hold them.
//!
//! | The master has | Its first key is in |
//! |---|---|
//! | Credentials | `secrets.key` in the credentials directory |
//! | Credentials from release 0.1, without that file | None: it is derived from `peer.token` |
//! | No credentials | `secrets.key` in the data directory. The leader makes it, and sends it to the other members. |
//!
//! The first key encrypts. Every key decrypts, so that a new one can be put before an old one.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use allot_model::{Invalid, Principal, SecretName, SecretRecord, SecretValue, Time};
use allot_proto::{Token, read_secret};
use parking_lot::{Mutex, RwLock};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::SystemRandom;

use crate::credential_files::CredentialFiles;
use crate::{Config, Error};

/// Holds the keys that encrypt secrets, as a line of hex digits each.
pub const SECRETS_KEY_FILE: &str = "secrets.key";

/// The most keys in one file.
const KEYS: usize = 16;

type KeyBytes = [u8; 32];

/// The text of a new [`SECRETS_KEY_FILE`].
pub fn new_secrets_key() -> String {
    line(&random())
}

/// The text of the [`SECRETS_KEY_FILE`] that credentials without one stand for.
pub fn secrets_key_of(peer: &Token) -> String {
    line(&derive(&peer.hash(), "secrets key"))
}

fn line(key: &KeyBytes) -> String {
    hex::encode(key) + "\n"
}

fn random<const N: usize>() -> [u8; N] {
    ring::rand::generate(&SystemRandom::new()).expect("the kernel has random numbers").expose()
}

/// A separate key for each purpose.
fn derive(key: &KeyBytes, purpose: &str) -> KeyBytes {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), purpose.as_bytes());
    tag.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

struct Key {
    bytes: KeyBytes,
    /// Stored with each secret. It reveals nothing about the key.
    id: String,
    cipher: LessSafeKey,
    signer: hmac::Key,
}

impl Key {
    fn new(bytes: KeyBytes) -> Self {
        let cipher = UnboundKey::new(&CHACHA20_POLY1305, &derive(&bytes, "encryption"));
        Self {
            bytes,
            id: hex::encode(&derive(&bytes, "id")[..6]),
            cipher: LessSafeKey::new(cipher.expect("the cipher takes 32 bytes")),
            signer: hmac::Key::new(hmac::HMAC_SHA256, &derive(&bytes, "discovery")),
        }
    }
}

pub(crate) struct Keyring {
    keys: RwLock<Vec<Key>>,
    path: PathBuf,
    /// With credentials, the key derived from `peer.token`. All members have it, even while their
    /// key files differ, so it signs the discovery tokens.
    peer_key: Option<Key>,
    /// Held while the file is written.
    writing: Mutex<()>,
}

fn unusable(path: &Path, why: impl ToString) -> Error {
    Error::SecretsKey { path: path.into(), why: why.to_string() }
}

/// The keys in a file, or none if it does not exist.
fn read(path: &Path) -> Result<Vec<KeyBytes>, Error> {
    if !path.try_exists().map_err(|why| unusable(path, why))? {
        return Ok(Vec::new());
    }
    let text = read_secret(path).map_err(|why| unusable(path, why))?;
    let keys =
        String::from_utf8_lossy(&text).split_whitespace().map(hex::FromHex::from_hex).collect();
    match keys {
        Ok::<Vec<_>, _>(keys) if (1..=KEYS).contains(&keys.len()) => Ok(keys),
        _ => Err(unusable(path, format!("it must have 1 to {KEYS} lines of 64 hex digits each"))),
    }
}

fn write(path: &Path, keys: &[KeyBytes]) -> io::Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(keys.iter().map(line).collect::<String>().as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}

/// Ties a ciphertext to its owner and name, so that it is of no use under another.
fn binding(owner: Option<&Principal>, name: &SecretName) -> Aad<String> {
    Aad::from(SecretRecord::path(owner, name))
}

impl Keyring {
    pub(crate) fn load(config: &Config, files: Option<&CredentialFiles>) -> Result<Self, Error> {
        let in_data_dir = config.data_dir.join(SECRETS_KEY_FILE);
        let in_credentials = config.credentials.as_ref().map(|dir| dir.join(SECRETS_KEY_FILE));
        let peer_key = files.map(|it| derive(&it.peer.hash(), "secrets key"));
        let mut keys = in_credentials.as_deref().map(read).transpose()?.unwrap_or_default();
        keys.extend(peer_key);
        // With credentials, these decrypt what was set before the cluster had any.
        keys.extend(read(&in_data_dir)?);
        Ok(Self {
            keys: RwLock::new(keys.into_iter().map(Key::new).collect()),
            path: in_credentials.unwrap_or(in_data_dir),
            peer_key: peer_key.map(Key::new),
            writing: Mutex::default(),
        })
    }

    /// Makes a key if there is none, as on a new master without credentials. Blocks.
    pub(crate) fn create_if_empty(&self) -> Result<(), Error> {
        if self.keys.read().is_empty() { self.add(&[random()]) } else { Ok(()) }
    }

    /// With credentials, the ids of the keys, for comparing them with another member's.
    pub(crate) fn ids(&self) -> Vec<String> {
        let keys = self.keys.read();
        keys.iter().filter(|_| self.peer_key.is_some()).map(|key| key.id.clone()).collect()
    }

    /// The keys that a leader sends to the other members. Keys from credentials are never sent.
    pub(crate) fn shared(&self) -> Vec<Vec<u8>> {
        let keys = self.keys.read();
        keys.iter().filter(|_| self.peer_key.is_none()).map(|key| key.bytes.into()).collect()
    }

    /// Those of a leader's [`shared`](Self::shared) keys that this member must [`add`](Self::add).
    pub(crate) fn lacking(&self, shared: &[Vec<u8>]) -> Vec<KeyBytes> {
        let keys = self.keys.read();
        let shared = shared.iter().filter_map(|bytes| KeyBytes::try_from(&bytes[..]).ok());
        let is_lacking = |bytes: &KeyBytes| keys.iter().all(|key| key.bytes != *bytes);
        shared.filter(|bytes| self.peer_key.is_none() && is_lacking(bytes)).collect()
    }

    /// Stores the keys in the data directory, and only then uses them. Blocks.
    pub(crate) fn add(&self, new: &[KeyBytes]) -> Result<(), Error> {
        let _writing = self.writing.lock();
        let mut all: Vec<_> = self.keys.read().iter().map(|key| key.bytes).collect();
        // An operator may have added a line since the start.
        for bytes in read(&self.path)?.iter().chain(new) {
            if !all.contains(bytes) {
                all.push(*bytes);
            }
        }
        Invalid::unless_within("keys", all.len(), KEYS).map_err(|why| unusable(&self.path, why))?;
        write(&self.path, &all).map_err(|why| unusable(&self.path, why))?;
        *self.keys.write() = all.into_iter().map(Key::new).collect();
        Ok(())
    }

    /// `None` if there is no key yet.
    pub(crate) fn encrypt(
        &self,
        owner: Option<Principal>,
        name: SecretName,
        value: &SecretValue,
        set_at: Time,
    ) -> Option<SecretRecord> {
        let keys = self.keys.read();
        let key = keys.first()?;
        let nonce = random::<NONCE_LEN>();
        let mut bytes = value.bytes().to_vec();
        let binding = binding(owner.as_ref(), &name);
        let unique = Nonce::assume_unique_for_key(nonce);
        key.cipher.seal_in_place_append_tag(unique, binding, &mut bytes).ok()?;
        let ciphertext = [&nonce[..], &bytes].concat();
        Some(SecretRecord { owner, name, key_id: key.id.clone(), ciphertext, set_at })
    }

    pub(crate) fn has_key_of(&self, secret: &SecretRecord) -> bool {
        self.keys.read().iter().any(|key| key.id == secret.key_id)
    }

    pub(crate) fn decrypt(&self, secret: &SecretRecord) -> Result<SecretValue, Invalid> {
        let SecretRecord { owner, name, key_id, ciphertext, set_at: _ } = secret;
        let keys = self.keys.read();
        let key = keys.iter().find(|key| key.id == *key_id).ok_or_else(|| {
            Invalid::new(format!(
                "secret {name} was encrypted with key {key_id}, which the leading master does not \
                 have; set the secret again, or have an operator add the old {SECRETS_KEY_FILE} to \
                 {} and restart the master",
                self.path.display()
            ))
        })?;
        let open = || {
            let (nonce, rest) = ciphertext.split_first_chunk()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let mut bytes = rest.to_vec();
            let binding = binding(owner.as_ref(), name);
            let value = key.cipher.open_in_place(nonce, binding, &mut bytes).ok()?;
            Some(SecretValue::new(&*value))
        };
        open().ok_or_else(|| Invalid::new(format!("secret {name} is damaged; set it again")))
    }

    /// Signs what a discovery token says. `None` if there is no key yet.
    pub(crate) fn sign(&self, claim: &[u8]) -> Option<hmac::Tag> {
        let keys = self.keys.read();
        Some(hmac::sign(&self.peer_key.as_ref().or(keys.first())?.signer, claim))
    }

    pub(crate) fn has_signed(&self, claim: &[u8], signature: &[u8]) -> bool {
        let has_signed = |key: &Key| hmac::verify(&key.signer, claim, signature).is_ok();
        match &self.peer_key {
            Some(key) => has_signed(key),
            None => self.keys.read().iter().any(has_signed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encrypt(keyring: &Keyring) -> SecretRecord {
        let value = SecretValue::new("hunter2");
        keyring.encrypt("ann".parse().ok(), "db".parse().unwrap(), &value, Time::default()).unwrap()
    }

    fn in_dir(dir: &tempfile::TempDir) -> Keyring {
        let keyring = Keyring::load(&Config::new(dir.path()), None).unwrap();
        keyring.create_if_empty().unwrap();
        keyring
    }

    #[test]
    fn a_value_is_readable_only_unchanged_with_its_key_owner_and_name() {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let secret = encrypt(&in_dir(&dirs[0]));
        let restarted = in_dir(&dirs[0]);
        assert_eq!(restarted.decrypt(&secret).unwrap().bytes(), b"hunter2");
        assert_ne!(encrypt(&restarted).ciphertext, secret.ciphertext);

        let changes: [fn(&mut SecretRecord); 5] = [
            |it| it.owner = "bob".parse().ok(),
            |it| it.owner = None,
            |it| it.name = "web".parse().unwrap(),
            |it| it.ciphertext[NONCE_LEN] ^= 1,
            |it| it.ciphertext.truncate(3),
        ];
        for change in changes {
            let mut changed = secret.clone();
            change(&mut changed);
            assert!(restarted.decrypt(&changed).unwrap_err().to_string().contains("damaged"));
        }

        let member = in_dir(&dirs[1]);
        assert!(member.decrypt(&secret).unwrap_err().to_string().contains(&secret.key_id));
        member.add(&member.lacking(&restarted.shared())).unwrap();
        assert!(in_dir(&dirs[1]).decrypt(&secret).is_ok());
    }

    #[test]
    fn credentials_without_a_key_file_work_and_can_be_given_one_later() {
        let dir = tempfile::tempdir().unwrap();
        let mut config = Config::new(dir.path().join("data"));
        config.credentials = Some(dir.path().into());
        let files = || CredentialFiles { peer: Token::generate(), admins: Vec::new() };
        let old = files();
        let keyring = Keyring::load(&config, Some(&old)).unwrap();
        let secret = encrypt(&keyring);
        assert!(keyring.shared().is_empty());

        let rotated = || Keyring::load(&config, Some(&files()));
        assert!(!rotated().unwrap().has_key_of(&secret));
        let put = |text: String| {
            let mut file = tempfile::NamedTempFile::new_in(&dir).unwrap();
            file.write_all(text.as_bytes()).unwrap();
            file.persist(dir.path().join(SECRETS_KEY_FILE)).unwrap();
        };
        put(new_secrets_key() + &secrets_key_of(&old.peer));
        let keyring = rotated().unwrap();
        assert!(keyring.decrypt(&secret).is_ok());
        assert_ne!(encrypt(&keyring).key_id, secret.key_id);

        for text in ["", "abc\n"] {
            put(text.into());
            assert!(rotated().is_err_and(|why| why.to_string().contains("64 hex digits")));
        }
    }
}
