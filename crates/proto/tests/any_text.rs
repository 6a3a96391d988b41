//! Arbitrary text at each parser of names, amounts and addresses: none panics, and what one takes
//! it also takes as it writes it.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use allot_model::*;
use allot_proto::{Masters, Token};

const SCRAPS: &str = "cpus|mem|ports|gpus|rack|max|per|in|exists|spread over|none|on|admin|allot|o1|\
    :|:|;|,|.|-|/|=|!=|(|)|[|]|{|}|*| | |\t|\r\n|\0|é|\u{feff}|0|1|2|0.5|1e400|65536|NaN|\
    18446744073709551616|99999999999999999999999999999999999999999|GiB|m|ms|years|::1|http://|a";

/// Counts the texts that it takes.
fn check<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> usize {
    let Ok(value) = text.parse::<T>() else { return 0 };
    let written = value.to_string();
    assert!(
        written.is_empty() || written.parse::<T>().ok() == Some(value),
        "{text:?} as {written:?}"
    );
    1
}

#[test]
fn no_text_makes_a_parser_panic() {
    let (scraps, mut random) = (SCRAPS.split('|').collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
    let token = Token::generate().with_pin(Some([1; 32])).reveal();
    let samples = [
        "cpus:1.5;mem:2GiB;ports:[1-9,20];gpus:{a,b}",
        "cpus(eng/web):2;mem:1",
        "cpus:8;gpus:0",
        "rack:r1;zone:a",
        "rack in (a, b)",
        "max 2 per rack",
        "eng/web",
        "a:1,[::1]:2",
        "o1-2",
        "1h 30min",
        "2.5",
        "cpus,mem",
        "read-only",
        "charged",
        "dry-run",
        &token,
    ];
    let checks = [
        check::<Resources>,
        check::<Quantities>,
        check::<Limit>,
        check::<Attributes>,
        check::<Constraint>,
        check::<RoleName>,
        check::<Masters>,
        check::<OfferId>,
        check::<Weight>,
        check::<Enforcement>,
        check::<TaskId>,
        check::<ResourceName>,
        check::<TokenKind>,
        check::<OverheadPolicy>,
        check::<RevocationMode>,
    ];
    let mut taken = checks.map(|_| 0);
    for _ in 0..30_000 {
        let mut text: Vec<_> = random.choice(samples).unwrap().chars().collect();
        for _ in 0..random.usize(..4) {
            let at = random.usize(..=text.len());
            let end = text.len().min(at + random.usize(..4));
            text.splice(at..end, random.choice(&scraps).unwrap().chars());
        }
        let text = String::from_iter(text);
        taken.iter_mut().zip(checks).for_each(|(count, check)| *count += check(&text));
        drop((split_reservations(&text), parse_overhead(&text), text.parse::<Token>()));
        drop((units::parse_duration(&text), units::parse_size(&text), units::parse_bool(&text)));
    }
    assert!(!taken.contains(&0), "{taken:?}");
}
