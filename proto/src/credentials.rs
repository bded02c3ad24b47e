//! Names and reads the files that protect a daemon's TCP port. `docs/remote.md` has the layout.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, RootCertStore};
use sha2::{Digest, Sha256};

/// The certificate of the authority that has signed all others.
pub const CA_CERT: &str = "ca.pem";
/// The certificate of the daemon or of the client.
pub const CERTIFICATE: &str = "cert.pem";
/// The private key of [`CERTIFICATE`].
pub const KEY: &str = "key.pem";
pub const TOKEN: &str = "token";
/// The name that a client expects in the daemon's certificate, in place of the host that it dials.
pub const SERVER_NAME: &str = "server-name";
/// The daemon's list of who may connect: a [`UserEntry`] on each line.
pub const USERS: &str = "users";

/// How a client proves who it is.
#[derive(Clone, Copy)]
pub enum Credential<'a> {
    Token(&'a str),
    /// A certificate in DER form.
    Certificate(&'a [u8]),
}

/// Returns what [`USERS`] holds for a credential. With digests, one list revokes tokens and certificates
/// alike, and the daemon parses no names. The prefix keeps a certificate, which is public, from passing for a
/// token.
pub fn digest(credential: Credential<'_>) -> String {
    let (kind, bytes) = match credential {
        Credential::Token(token) => ("token", token.as_bytes()),
        Credential::Certificate(certificate) => ("certificate", certificate),
    };
    format!("{kind}:{}", hex::encode(Sha256::digest(bytes)))
}

/// One line of [`USERS`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserEntry {
    pub user: String,
    pub digest: String,
    /// A line without this never expires.
    pub expires: Option<SystemTime>,
}

impl UserEntry {
    /// Returns `None` for a line that holds only a comment or nothing.
    pub fn parse(line: &str) -> Result<Option<Self>, &'static str> {
        let entry = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
        match Vec::from_iter(entry.split_whitespace())[..] {
            [] => Ok(None),
            [user, digest, ref time @ ..] if digest.contains(':') && time.len() < 2 => {
                let expires = time.first().map(|time| humantime::parse_rfc3339_weak(time)).transpose();
                let expires = expires.map_err(|_| "does not end with a time such as 2030-01-31T00:00:00Z")?;
                Ok(Some(Self { user: user.into(), digest: digest.to_lowercase(), expires }))
            }
            _ => Err("is not a user and a digest"),
        }
    }

    pub fn is_certificate(&self) -> bool {
        self.digest.starts_with("certificate:")
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= SystemTime::now())
    }
}

impl fmt::Display for UserEntry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.user, self.digest)?;
        self.expires
            .iter()
            .try_for_each(|&time| write!(formatter, " {}", humantime::format_rfc3339_seconds(time)))
    }
}

/// The remedy for anything that has expired.
pub const RENEW: &str = "Have the daemon's owner run `leakline certs --renew`, and copy the new files";

/// The cryptography that tonic uses for the client's connections too.
#[allow(
    deprecated,
    reason = "the other provider is a much larger C library, which tonic's features do not build"
)]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Makes what checks clients' certificates against the text of [`CA_CERT`].
pub fn client_verifier(authority: &str) -> Option<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
    WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build().ok()
}

/// Says why a certificate was refused and what to do, in words that follow "the certificate".
pub fn refusal(error: &rustls::Error) -> String {
    use CertificateError::*;
    match error {
        // All of leakline's authorities have one name, so another's certificate fails at its signature.
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "is from another authority. Use credentials from the `leakline certs` folder that made the daemon's".into()
        }
        rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. }) => format!("has expired. {RENEW}"),
        rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => {
            "is not valid yet. Check the clocks of both machines".into()
        }
        _ => format!("was refused: {error}. Copy the credentials again from the folder of `leakline certs`"),
    }
}
