//! A token's text: `allot.ID.SECRET`, and then `.PIN` if it also names the cluster's CA.

use std::fmt;
use std::str::FromStr;

use allot_model::Invalid;
use ring::digest::{SHA256, digest};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

const ID_BYTES: usize = 6;
const SECRET_BYTES: usize = 24;

/// A SHA-256 hash.
pub type Hash = [u8; 32];

/// The secret with which a caller authenticates to a master. Only [`reveal`](Self::reveal) returns
/// the secret.
#[derive(Clone)]
pub struct Token {
    id: [u8; ID_BYTES],
    secret: [u8; SECRET_BYTES],
    pin: Option<Hash>,
}

/// SHA-256. Secrets are long and random, so they need no slow password hash.
pub fn hash_of(secret: &[u8]) -> Hash {
    digest(&SHA256, secret).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// A new secret key for an agent. The agent's id is derived from it, so only that agent can claim
/// the id.
pub fn new_agent_key() -> Vec<u8> {
    let mut key = vec![0; 32];
    SystemRandom::new().fill(&mut key).expect("the kernel has random numbers");
    key
}

/// The id of the agent that has this key.
pub fn agent_id_of(key: &[u8]) -> String {
    hex::encode(&hash_of(key)[..16])
}

impl Token {
    /// A new token, which pins no CA.
    #[doc(hidden)]
    pub fn generate() -> Self {
        let mut id = [0; ID_BYTES];
        let mut secret = [0; SECRET_BYTES];
        for bytes in [&mut id[..], &mut secret] {
            SystemRandom::new().fill(bytes).expect("the kernel has random numbers");
        }
        Self { id, secret, pin: None }
    }

    /// The credential of the agent that has `key`. Its id is the start of the agent's, and its secret
    /// is a signature of that id, so any master with the same `signer` can issue and recognise it.
    #[doc(hidden)]
    pub fn for_agent(key: &[u8], signer: &Hash) -> Self {
        Self::signed(*hash_of(key).first_chunk().expect("an id is shorter than a hash"), signer)
    }

    /// Whether [`for_agent`](Self::for_agent) has made it with this signer.
    #[doc(hidden)]
    pub fn is_signed_by(&self, signer: &Hash) -> bool {
        // Hashes are compared, so the time that this takes says nothing about the secret.
        Self::signed(self.id, signer).hash() == self.hash()
    }

    fn signed(id: [u8; ID_BYTES], signer: &Hash) -> Self {
        let claim = [&b"agent credential "[..], &id].concat();
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, signer), &claim);
        let secret = *signature.as_ref().first_chunk().expect("a secret is shorter than a hash");
        Self { id, secret, pin: None }
    }

    /// Names the token in listings. It is no secret.
    pub fn id(&self) -> String {
        hex::encode(self.id)
    }

    /// The hash of the secret, which is all that a master stores of it.
    #[doc(hidden)]
    pub fn hash(&self) -> Hash {
        hash_of(&self.secret)
    }

    /// The hash of the CA's public key.
    #[doc(hidden)]
    pub fn pin(&self) -> Option<Hash> {
        self.pin
    }

    /// The same token, for a cluster with this CA.
    #[must_use]
    #[doc(hidden)]
    pub fn with_pin(self, pin: Option<Hash>) -> Self {
        Self { pin, ..self }
    }

    /// The whole text.
    pub fn reveal(&self) -> String {
        let pin = self.pin.map(|pin| format!(".{}", hex::encode(pin))).unwrap_or_default();
        format!("allot.{}.{}{pin}", self.id(), hex::encode(self.secret))
    }
}

/// The error never quotes the text, which may be most of a secret.
impl FromStr for Token {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        use hex::FromHex;
        let parse = || {
            let mut parts =
                text.trim_start_matches('\u{feff}').trim().strip_prefix("allot.")?.split('.');
            let id = FromHex::from_hex(parts.next()?).ok()?;
            let secret = FromHex::from_hex(parts.next()?).ok()?;
            let pin = parts.next().map(FromHex::from_hex).transpose().ok()?;
            parts.next().is_none().then_some(Self { id, secret, pin })
        };
        parse().ok_or_else(|| {
            Invalid::new(
                "the token is malformed or cut short; it is one word that starts with 'allot.'",
            )
        })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "token {}", self.id())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_reads_back_and_shows_its_secret_nowhere_else() {
        let token = Token::generate().with_pin(Some([7; 32]));
        let text = token.reveal();
        let read: Token = format!("{text}\r\n").parse().unwrap();
        assert_eq!((read.id(), read.hash(), read.pin()), (token.id(), token.hash(), token.pin()));
        let error = text[..text.len() - 1].parse::<Token>().unwrap_err();
        let secret = text.split('.').nth(2).unwrap();
        assert!(!format!("{token:?} {error}").contains(secret));
        assert_ne!(Token::generate().hash(), token.hash());
    }

    #[test]
    fn an_agents_credential_is_named_after_it_and_recognised_only_by_its_signer() {
        let (key, signer) = (new_agent_key(), [1; 32]);
        let credential = Token::for_agent(&key, &signer);
        let agent = agent_id_of(&key).parse().unwrap();
        assert_eq!(credential.id(), allot_model::JoinedAgent::credential_id(&agent));
        assert!(credential.is_signed_by(&signer) && !credential.is_signed_by(&[2; 32]));
        assert!(!Token { id: [0; ID_BYTES], ..credential }.is_signed_by(&signer));
    }
}
