//! One connection to a master: its TLS, and the token on each of its calls.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allot_model::Invalid;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, InvalidMessage};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Endpoint, Uri};
use tonic::{Request, Status};
use tower::service_fn;

use crate::plain::{ACCEPT_TIMEOUT, Plain};
use crate::{Credentials, Pipes, Token, certificate_fault, masters};

/// A connection whose calls carry the token, if there is one.
pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

/// Adds the token to each call. Without TLS it has none, or a task's discovery token.
#[derive(Clone, Debug)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Bearer {
    fn of(token: &Token) -> Self {
        Self::of_text(&token.clone().with_pin(None).reveal()).expect("a token is ASCII")
    }

    pub(crate) fn of_text(token: &str) -> Option<Self> {
        let mut value: AsciiMetadataValue = format!("Bearer {token}").parse().ok()?;
        value.set_sensitive(true);
        Some(Self(Some(value)))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

/// Something answers at the address, and cannot be verified as a master of this cluster.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Untrusted(pub String);

/// The address, transport and token with which to connect to one master.
pub struct Route {
    endpoint: Endpoint,
    transport: Transport,
    bearer: Bearer,
}

enum Transport {
    Tls(Tls),
    Plain(Plain),
    Pipes(Arc<dyn Pipes>),
}

#[derive(Clone)]
struct Tls {
    connector: TlsConnector,
    name: ServerName<'static>,
    address: String,
}

/// The host of a `host:port`, as a certificate names it.
pub fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |it| it.0).trim_matches(['[', ']'])
}

impl Route {
    /// Reads the files of `credentials`, and does not connect yet.
    pub fn new(address: &str, credentials: &Credentials) -> Result<Self, Invalid> {
        let refuse =
            |why: &dyn fmt::Display| Invalid::value("master address", address, why.to_string());
        let address = masters::read_address(address).ok_or_else(|| refuse(&"write HOST:PORT"))?;
        let endpoint = masters::tuned_endpoint(&address);
        let task_bearer = credentials.task_bearer.clone().unwrap_or(Bearer(None));
        let (token, Some(trust)) = credentials.read()? else {
            let transport = match &credentials.pipes {
                Some(pipes) => Transport::Pipes(pipes.clone()),
                None => Transport::Plain(Plain::new(address, &credentials.master_users)?),
            };
            let endpoint = endpoint.connect_timeout(ACCEPT_TIMEOUT);
            return Ok(Self { endpoint, transport, bearer: task_bearer });
        };
        let name =
            ServerName::try_from(host_of(&address).to_owned()).map_err(|why| refuse(&why))?;
        let origin = format!("https://{address}").parse().map_err(|why| refuse(&why))?;
        let connector = Arc::new(trust.client_config().map_err(|why| refuse(&why))?).into();
        let bearer = token.as_ref().map_or(task_bearer, Bearer::of);
        Ok(Self {
            endpoint: endpoint.origin(origin),
            transport: Transport::Tls(Tls { connector, name, address }),
            bearer,
        })
    }

    /// Sends a ping after this much silence, and closes the connection if no answer comes within
    /// the same time.
    pub(crate) fn pinging(self, silence: Duration) -> Self {
        Self {
            endpoint: self.endpoint.http2_keep_alive_interval(silence).keep_alive_timeout(silence),
            ..self
        }
    }

    /// Connects now.
    pub async fn connect(self) -> Result<Channel, tonic::transport::Error> {
        let channel = match self.transport {
            Transport::Pipes(_) => return Ok(self.connect_lazy()),
            Transport::Tls(tls) => {
                let connect = service_fn(move |_: Uri| tls.clone().connect());
                self.endpoint.connect_with_connector(connect).await
            }
            Transport::Plain(plain) => {
                let connect = service_fn(move |uri| plain.clone().connect(uri));
                self.endpoint.connect_with_connector(connect).await
            }
        };
        Ok(Channel::new(channel?, self.bearer))
    }

    /// Connects at the first call.
    pub fn connect_lazy(self) -> Channel {
        let channel = match self.transport {
            Transport::Pipes(pipes) => {
                let open = move |_: Uri| {
                    std::future::ready(std::io::Result::Ok(TokioIo::new(pipes.open())))
                };
                self.endpoint.connect_with_connector_lazy(service_fn(open))
            }
            Transport::Tls(tls) => {
                let connect = service_fn(move |_: Uri| tls.clone().connect());
                self.endpoint.connect_with_connector_lazy(connect)
            }
            Transport::Plain(plain) => {
                let connect = service_fn(move |uri| plain.clone().connect(uri));
                self.endpoint.connect_with_connector_lazy(connect)
            }
        };
        Channel::new(channel, self.bearer)
    }
}

impl Tls {
    async fn connect(self) -> Result<TokioIo<TlsStream<TcpStream>>, Box<dyn Error + Send + Sync>> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        match self.connector.connect(self.name, stream).await {
            Ok(stream) => Ok(TokioIo::new(stream)),
            Err(error) => match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(error) => Err(Untrusted(explain(&self.address, error)).into()),
                None => Err(error.into()),
            },
        }
    }
}

fn explain(address: &str, error: &rustls::Error) -> String {
    use CertificateError::{BadSignature, ExpiredContext, NotValidForNameContext, UnknownIssuer};
    match error {
        rustls::Error::InvalidCertificate(error) => {
            let remedy = match error {
                UnknownIssuer | BadSignature => {
                    "; the token or --ca-file has the wrong CA for this cluster"
                }
                ExpiredContext { .. } => {
                    "; renew it with `allot init --renew`, or correct this machine's clock"
                }
                NotValidForNameContext { .. } => "; use the name in the certificate",
                _ => "",
            };
            format!("the certificate of {address} {}{remedy}", certificate_fault(error))
        }
        rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType) => format!(
            "{address} does not speak TLS, and a token is never sent without it; start that master \
             with --credentials, or give no token"
        ),
        error => format!("TLS with {address} failed: {error}"),
    }
}
