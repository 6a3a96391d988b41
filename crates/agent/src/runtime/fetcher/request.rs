//! The in-memory file that carries a launch to the fetcher, and the fetcher's result back.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};
use prost::Message;

use crate::formats::Launch;
use crate::host::process;
use crate::runtime::start::FETCH_REQUEST_FD;
use crate::sandbox::fetch::FetchResult;

/// The first byte of a result. No protobuf message, and so no launch, starts with one of these.
const FETCHED: u8 = 0;
const FAILED: u8 = 1;
const FAULT: u8 = 2;

pub(crate) struct FetchRequest(pub File);

impl FetchRequest {
    pub fn new(launch: &Launch) -> io::Result<Self> {
        let fetch_request = Self(memfd_create(c"fetch-request", MFdFlags::MFD_CLOEXEC)?.into());
        fetch_request.0.write_all_at(&launch.encode_to_vec(), 0)?;
        Ok(fetch_request)
    }

    /// Takes the request that this process has inherited.
    pub(super) fn receive() -> io::Result<(Self, Launch)> {
        let mut fetch_request = Self(process::inherit(FETCH_REQUEST_FD)?.into());
        if !fetch_request.0.metadata()?.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut bytes = Vec::new();
        fetch_request.0.read_to_end(&mut bytes)?;
        Ok((fetch_request, Launch::decode(&bytes[..])?))
    }

    pub(super) fn answer(self, result: &FetchResult) -> io::Result<()> {
        let (kind, text) = match result {
            FetchResult::Fetched => (FETCHED, ""),
            FetchResult::Failed(why) => (FAILED, why.as_str()),
            FetchResult::Fault(why) => (FAULT, why.as_str()),
        };
        self.0.set_len(0)?;
        self.0.write_all_at(&[&[kind], text.as_bytes()].concat(), 0)
    }

    /// `None` if the fetcher wrote no result.
    pub fn result(&self) -> Option<FetchResult> {
        let mut bytes = [0; 1024];
        let count = self.0.read_at(&mut bytes, 0).ok()?;
        let (kind, text) = bytes[..count].split_first()?;
        let text = || String::from_utf8_lossy(text).into_owned();
        match *kind {
            FETCHED => Some(FetchResult::Fetched),
            FAILED => Some(FetchResult::Failed(text())),
            FAULT => Some(FetchResult::Fault(text())),
            _ => None,
        }
    }
}
