//! Opens TLS connections with the daemon's certificate, and checks the certificates of clients.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use leakline_proto::credentials;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Checks in the handshake only that the client has its certificate's key. A refusal there could carry no message,
/// so [`Tls::check_client`] judges the certificate itself at each request.
#[derive(Debug)]
struct KeyOnly(Arc<dyn ClientCertVerifier>);

type Verified<T> = Result<T, rustls::Error>;

impl ClientCertVerifier for KeyOnly {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Verified<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

#[derive(Clone)]
pub(super) struct Tls {
    config: ServerConfig,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Tls {
    /// Takes the texts of the authority's certificate, the daemon's certificate and its key.
    pub(super) fn new([authority, chain, key]: &[String; 3]) -> Result<Self> {
        let verifier =
            credentials::client_verifier(authority).context("the authority's certificate is damaged")?;
        let config = || {
            let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>()?;
            let builder = ServerConfig::builder_with_provider(credentials::crypto())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(Arc::new(KeyOnly(verifier.clone())));
            anyhow::Ok(builder.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes())?)?)
        };
        Ok(Self {
            config: config().context("the daemon's certificate and key are invalid or do not match")?,
            verifier,
        })
    }

    /// Returns `None` if the handshake fails. `protocol` is the version of HTTP, by its name in TLS.
    pub(super) async fn accept<T: AsyncRead + AsyncWrite + Unpin>(
        mut self,
        stream: T,
        protocol: &str,
    ) -> Option<TlsStream<T>> {
        self.config.alpn_protocols = vec![protocol.into()];
        let handshake =
            tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(self.config)).accept(stream));
        handshake.await.ok()?.inspect_err(|error| tracing::debug!("a handshake failed: {error}")).ok()
    }

    pub(super) fn check_client(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
    ) -> Verified<()> {
        self.verifier.verify_client_cert(own, others, UnixTime::now()).map(drop)
    }
}
