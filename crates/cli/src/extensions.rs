//! What a master serves on its port besides Allot's own API.

use std::sync::Arc;

use allot_master::extension::Extension;

pub fn all() -> Vec<Arc<dyn Extension>> {
    vec![Arc::new(allot_mesos::MasterApi::new())]
}
