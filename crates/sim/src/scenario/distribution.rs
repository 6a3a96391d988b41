//! How long tasks run: a fixed time, or one drawn at random.

use std::str::FromStr;
use std::time::Duration;

use super::fields::{LONGEST, span};

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Distribution {
    Fixed(f64),
    Uniform { least: f64, most: f64 },
    Exponential { mean: f64 },
    Lognormal { median: f64, sigma: f64 },
}

impl Distribution {
    pub fn typical(self) -> f64 {
        match self {
            Self::Fixed(it)
            | Self::Exponential { mean: it }
            | Self::Lognormal { median: it, .. } => it,
            Self::Uniform { least, most } => (least + most) / 2.0,
        }
    }

    pub fn draw(self, random: &mut fastrand::Rng) -> Duration {
        let mut surprise = || -(1.0 - random.f64()).ln();
        let seconds = match self {
            Self::Fixed(seconds) => seconds,
            Self::Uniform { least, most } => least + (most - least) * random.f64(),
            Self::Exponential { mean } => mean * surprise(),
            Self::Lognormal { median, sigma } => {
                // Box and Muller's transform.
                let radius = (2.0 * surprise()).sqrt();
                median * (sigma * radius * (std::f64::consts::TAU * random.f64()).cos()).exp()
            }
        };
        Duration::from_secs_f64(seconds.min(LONGEST.as_secs_f64()))
    }
}

impl FromStr for Distribution {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str =
            "write 30s, uniform(10s, 1min), exponential(30s) or lognormal(30s, 1.5)";
        let seconds = |text: &str| span(text).map(|it| it.as_secs_f64());
        let Some((name, rest)) = text.split_once('(') else {
            return seconds(text).map(Self::Fixed).map_err(|why| format!("{why}; {FORMS}"));
        };
        let arguments: Vec<_> = rest.trim().strip_suffix(')').ok_or(FORMS)?.split(',').collect();
        match (&*name.trim().to_ascii_lowercase(), &arguments[..]) {
            ("uniform", [least, most]) => match (seconds(least)?, seconds(most)?) {
                (least, most) if least <= most => Ok(Self::Uniform { least, most }),
                _ => Err("the shorter time comes first".into()),
            },
            ("exponential", [mean]) => Ok(Self::Exponential { mean: seconds(mean)? }),
            ("lognormal", [median, sigma]) => {
                let sigma = sigma.trim().parse().ok().filter(|it| (0.0..=10.0).contains(it));
                let sigma = sigma.ok_or("sigma is a number from 0 to 10")?;
                Ok(Self::Lognormal { median: seconds(median)?, sigma })
            }
            _ => Err(FORMS.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_the_stated_middle_and_tail() {
        for (text, median, p90) in [
            ("30s", 30.0, 30.0),
            ("Uniform(10s, 1min)", 35.0, 55.0),
            ("exponential(30s)", 20.8, 69.1),
            ("lognormal(30s, 1)", 30.0, 108.1),
        ] {
            let (distribution, mut random) =
                (text.parse::<Distribution>().unwrap(), fastrand::Rng::with_seed(1));
            let mut draws: Vec<_> = (0..20_000).map(|_| distribution.draw(&mut random)).collect();
            draws.sort();
            for (drawn, stated) in [(draws[10_000], median), (draws[18_000], p90)] {
                assert!((drawn.as_secs_f64() / stated - 1.0).abs() < 0.04, "{text}: {drawn:?}");
            }
        }
    }
}
