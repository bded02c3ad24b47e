//! Connects to a daemon over TCP, always with TLS.

use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use leakline_proto::address::Address;
use leakline_proto::credentials::{self, CA_CERT, CERTIFICATE, KEY, SERVER_NAME, TOKEN};
use leakline_proto::v1::tracer_client::TracerClient;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};

use crate::args::DaemonArgs;
use crate::files::input;
use crate::terminal::log;

/// How long a daemon may take to answer a request, so that a stopped daemon cannot hold up a job.
pub(super) const RPC_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A broken link gives no error, so the daemon is pinged this often, and has as long again to answer.
const KEEPALIVE: Duration = Duration::from_secs(5);
const WARNING_DAYS: u64 = 14;

pub(crate) type Client = TracerClient<InterceptedService<Channel, Bearer>>;

/// Sends the token, if there is one, with each call.
#[derive(Clone, Default)]
pub(crate) struct Bearer(Option<AsciiMetadataValue>);

impl tonic::service::Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

fn folder(args: &DaemonArgs) -> PathBuf {
    let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let config = config.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".config"));
    args.credentials.clone().unwrap_or(config.join("leakline"))
}

/// Warns once, however many nodes there are, if the certificate is valid now but will not be for long.
fn warn_of_expiry(authority: &str, certificate: &str) -> Option<()> {
    static WARNED: Once = Once::new();
    let (verifier, own) = (
        credentials::client_verifier(authority)?,
        CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?,
    );
    let is_valid = |days: u64| {
        let time = Duration::from_secs(UnixTime::now().as_secs() + days * 24 * 3600);
        verifier.verify_client_cert(&own, &[], UnixTime::since_unix_epoch(time)).is_ok()
    };
    let warn =
        || log(format_args!("your certificate expires within {WARNING_DAYS} days. {}", credentials::RENEW));
    (is_valid(0) && !is_valid(WARNING_DAYS)).then(|| WARNED.call_once(warn))
}

pub(super) async fn connect(address: &Address, host: &str, args: &DaemonArgs) -> Result<Client> {
    let folder = folder(args);
    let shown = folder.display();
    let read = |name| {
        let path = Some(folder.join(name)).filter(|path| path.try_exists().unwrap_or(true));
        path.map(|path| input::read_text(&path, "--credentials")).transpose()
    };
    let advice = "Give --credentials your folder from `leakline certs`";
    let authority = read(CA_CERT)?
        .with_context(|| format!("{address} is reached with TLS, and {shown} has no {CA_CERT}. {advice}"))?;
    let name = read(SERVER_NAME)?.unwrap_or(host.into());
    let mut tls =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&authority)).domain_name(name.trim());
    if let Some((certificate, key)) = read(CERTIFICATE)?.zip(read(KEY)?) {
        warn_of_expiry(&authority, &certificate);
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    let token = std::env::var("LEAKLINE_TOKEN").ok().filter(|token| !token.is_empty()).or(read(TOKEN)?);
    let token =
        token.map(|token| format!("Bearer {}", token.trim()).parse::<AsciiMetadataValue>()).transpose();
    let token = token.map_err(|_| anyhow!("the token is not one line of plain text. Copy it again"))?;

    let cause = |error| anyhow::Error::new(error).root_cause().to_string();
    let damaged =
        |error| anyhow!("the credentials in {shown} are damaged: {}. Copy them again", cause(error));
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?.timeout(RPC_TIMEOUT);
    let endpoint = endpoint.http2_keep_alive_interval(KEEPALIVE).keep_alive_timeout(KEEPALIVE);
    let endpoint = endpoint.connect_timeout(CONNECT_TIMEOUT).tls_config(tls.timeout(CONNECT_TIMEOUT));
    let channel = endpoint.map_err(damaged)?.connect().await.map_err(|error| {
        let error = anyhow::Error::new(error);
        let tls_error = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref());
        match tls_error {
            Some(error @ rustls::Error::InvalidCertificate(_)) => {
                anyhow!("the certificate of the daemon at {address} {}", credentials::refusal(error))
            }
            _ => anyhow!(
                "cannot reach a daemon at {address}: {}. Check that `leaklined --listen` serves that port, and the network",
                error.root_cause()
            ),
        }
    })?;
    Ok(TracerClient::with_interceptor(channel, Bearer(token)))
}
