//! Container images on this machine: gets them from registries and archives, unpacks and keeps them.
//!
//! Each layer becomes a *tree*: a hard-linked copy of the tree beneath, with the layer applied. So
//! an image's last tree is its whole file system, and images share the trees of common layers.
//!
//! | File | Job |
//! |---|---|
//! | `pull` | The steps from a reference to a tree, and retries |
//! | `registry`, `challenge`, `archive` | Where the bytes come from |
//! | `manifest`, `digest` | The JSON documents, and the choice of a platform |
//! | `layer` | Decompressing and checking one layer |
//! | `tree`, `links`, `budget` | Writing a tree, within the limits |
//! | `cache`, `stored` | Which trees exist, who may use them, and when they go |

mod archive;
mod budget;
mod cache;
mod challenge;
mod digest;
mod failure;
mod layer;
mod links;
mod manifest;
mod progress;
mod pull;
mod registry;
mod settings;
mod stored;
mod tree;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use self::cache::{Cache, Cached};
pub(crate) use self::failure::{Failure, Fault};
pub(crate) use self::progress::Progress;
pub(crate) use self::pull::{OpenFile, Patience, Pull, Wanted};
pub use self::settings::{ImageSettings, Mirrors};

/// An image that is unpacked and ready to run.
#[derive(Clone, Debug, Default)]
pub(crate) struct LocalImage {
    /// The image's files, beneath the data directory. They never change.
    pub root: PathBuf,
    pub config: ImageConfig,
}

/// How an image asks to be run. An empty field is one that the image does not set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// As `NAME=VALUE`.
    pub env: Vec<String>,
    pub working_dir: String,
    pub user: String,
    pub stop_signal: String,
}
