//! The files that are compiled in.

use std::sync::LazyLock;

pub struct Asset {
    pub path: &'static str,
    pub kind: &'static str,
    pub text: &'static str,
}

pub static ASSETS: [Asset; 4] = [
    Asset {
        path: "/ui/assets/style.css",
        kind: "text/css; charset=utf-8",
        text: include_str!("../../assets/style.css"),
    },
    Asset {
        path: "/ui/assets/live.js",
        kind: "text/javascript; charset=utf-8",
        text: include_str!("../../assets/live.js"),
    },
    Asset {
        path: "/ui/assets/sign-in.js",
        kind: "text/javascript; charset=utf-8",
        text: include_str!("../../assets/sign-in.js"),
    },
    Asset {
        path: "/ui/assets/icon.svg",
        kind: "image/svg+xml",
        text: include_str!("../../assets/icon.svg"),
    },
];

/// The URL of each asset. It includes a checksum, so it changes with the content.
pub static ADDRESSES: LazyLock<[String; 4]> = LazyLock::new(|| {
    ASSETS.each_ref().map(|it| format!("{}?{:08x}", it.path, crc32fast::hash(it.text.as_bytes())))
});
