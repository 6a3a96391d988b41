//! The text form of enums whose variants are each written as one word.

/// Implements `Display` from a list of variants and their words. If `$what` is given, it also
/// implements `FromStr`, which ignores case, `-` and `_`, and calls a bad value an invalid `$what`.
macro_rules! words {
    ($name:ident { $($variant:ident => $word:literal,)* }) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)* })
            }
        }
    };
    ($name:ident, $what:literal { $($variant:ident => $word:literal,)* }) => {
        words!($name { $($variant => $word,)* });

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let plain = |word: &str| word.trim().to_ascii_lowercase().replace(['_', '-'], "");
                $(if plain(text) == plain($word) { return Ok(Self::$variant); })*
                let [others @ .., last] = [$($word),*];
                Err(Self::Err::value($what, text, format!("use {} or {last}", others.join(", "))))
            }
        }
    };
}

pub(crate) use words;
