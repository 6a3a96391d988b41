//! HTTP and HTTPS for the fetcher, with every wait bounded.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{Certificate, RootCerts, TlsConfig};

const REDIRECTS: u32 = 10;
/// To resolve, to connect, and for each read and write.
const SILENCE: Duration = Duration::from_secs(60);
const WHOLE: Duration = Duration::from_secs(60 * 60);

pub(super) fn get(url: &str) -> io::Result<impl Read + use<>> {
    let secure = url.get(..6).is_some_and(|scheme| scheme.eq_ignore_ascii_case("https:"));
    let roots = rustls_native_certs::load_native_certs().certs;
    if secure && roots.is_empty() {
        return Err(io::Error::other(
            "the agent has no root certificates; install them, or set SSL_CERT_FILE for the task",
        ));
    }
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and simple to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(RootCerts::Specific(Arc::new(roots)));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        // So that no redirect leads from HTTPS to HTTP.
        .https_only(secure)
        .max_redirects(REDIRECTS)
        .user_agent(concat!("allot/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(Some(SILENCE))
        .timeout_connect(Some(SILENCE))
        .timeout_per_read(Some(SILENCE))
        .timeout_per_write(Some(SILENCE))
        .timeout_global(Some(WHOLE));
    let why = match config.build().new_agent().get(url).call() {
        Ok(response) if response.status() == 200 => return Ok(response.into_body().into_reader()),
        Ok(response) => format!("the server answered with status {}", response.status().as_u16()),
        Err(ureq::Error::StatusCode(code)) => format!("the server answered with status {code}"),
        Err(ureq::Error::TooManyRedirects) => format!("more than {REDIRECTS} redirects"),
        Err(ureq::Error::RequireHttpsOnly(_)) => "it redirects from HTTPS to HTTP".into(),
        Err(ureq::Error::BadUri(_)) => "its address is malformed".into(),
        Err(error) => error.to_string(),
    };
    Err(io::Error::other(why))
}
