//! Keeps a certificate authority in a folder, and writes the certificates that it signs.

use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use leakline_proto::credentials::{CA_CERT, CERTIFICATE, KEY};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};

use super::input;

pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_KEY: &str = "ca.key";
/// The authority's certificate lasts this much longer than those that are made or renewed with it.
const AUTHORITY_DAYS: u32 = 3650;

/// Writes a file whole or not at all, readable only by its owner.
pub(crate) fn save(folder: &Path, name: &str, text: &str) -> Result<()> {
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.persist(folder.join(name)).map_err(|failure| failure.error)
    };
    let unwritable =
        |error| anyhow!("cannot write {}: {error}. Choose another folder", folder.join(name).display());
    write().map(drop).map_err(unwritable)
}

/// The certificate is valid from a day ago, in case another machine's clock is behind.
fn params(subject: &str, names: Vec<String>, expires: SystemTime) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    (params.not_before, params.not_after) =
        ((SystemTime::now() - DAY).into(), (expires - Duration::from_secs(1)).into());
    Ok(params)
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    /// The time at which the certificates that it signs expire.
    expires: SystemTime,
}

impl Authority {
    /// Loads the key in `folder`, or creates one if the folder has none. If `renews`, the authority's certificate is
    /// signed anew. Its earlier copies stay valid, because the key and the name are the same.
    pub(crate) fn of(folder: &Path, expires: SystemTime, renews: bool) -> Result<Self> {
        let mut params = params("leakline authority", Vec::new(), expires + DAY * AUTHORITY_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let exists = [CA_CERT, CA_KEY, "daemon"].iter().any(|name| folder.join(name).exists());
        let key = if exists {
            let key = KeyPair::from_pem(&input::read_text(&folder.join(CA_KEY), "certs")?);
            key.map_err(|_| anyhow!("{CA_KEY} is damaged. Restore it, or use a new folder"))?
        } else {
            let key = KeyPair::generate()?;
            save(folder, CA_KEY, &key.serialize_pem()).map(|()| key)?
        };
        if renews || !exists {
            save(folder, CA_CERT, &params.self_signed(&key)?.pem())?;
        }
        let certificate = input::read_text(&folder.join(CA_CERT), "certs")?;
        Ok(Self { issuer: Issuer::new(params, key), certificate, expires })
    }

    /// Writes a new key and its certificate to `folder`. Only a daemon's certificate has `names`.
    pub(crate) fn issue(
        &self,
        folder: &Path,
        subject: &str,
        names: Vec<String>,
    ) -> Result<rcgen::Certificate> {
        let purpose = if names.is_empty() { ClientAuth } else { ServerAuth };
        let (key, mut params) = (KeyPair::generate()?, params(subject, names, self.expires)?);
        (params.extended_key_usages, params.use_authority_key_identifier_extension) = (vec![purpose], true);
        let certificate = params.signed_by(&key, &self.issuer)?;
        save(folder, CA_CERT, &self.certificate)?;
        save(folder, KEY, &key.serialize_pem())?;
        save(folder, CERTIFICATE, &certificate.pem())?;
        Ok(certificate)
    }
}
