//! Identifies a client, by its Unix socket's credentials or by a token or certificate.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use leakline_proto::credentials::{self, Credential, digest};
use tokio::sync::Semaphore;
use tonic::transport::server::TlsConnectInfo;
use tonic::transport::{Certificate, Identity, ServerTlsConfig};
use tonic::{Request, Status};
use tracer_host::account::UserAccount;
use tracer_model::Pid;

use super::connection::Peer;
use crate::ipc::requests::User;

const MAX_FILE_BYTES: u64 = 1 << 20;
const TLS_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Access {
    /// The only user besides root whom a private daemon serves.
    owner: Option<u32>,
    folder: PathBuf,
    permits: Arc<Semaphore>,
    max_clients: usize,
}

/// Reads a file of the daemon's credentials, and fails if its mode has any of the `forbidden` bits.
fn read(folder: &Path, name: &str, forbidden: u32) -> Result<String> {
    let (path, mut text) = (folder.join(name), String::new());
    let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
    let file = std::fs::File::open(&path).map_err(unreadable)?;
    let mode = file.metadata()?.permissions().mode();
    ensure!(mode & forbidden == 0, "{} is open to every user (chmod o-rw closes it)", path.display());
    file.take(MAX_FILE_BYTES).read_to_string(&mut text).map_err(unreadable)?;
    Ok(text)
}

/// Reads each user's name with the digest of a token or certificate. Digests let one list revoke both kinds,
/// with no parsing of certificates. The file is read at each request, so removing a line acts at once.
fn users(folder: &Path) -> Result<Vec<(String, String)>> {
    let (text, mut users) = (read(folder, credentials::USERS, 0o002)?, Vec::new());
    let path = folder.join(credentials::USERS);
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        match line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [user, digest] if digest.contains(':') => users.push((user.to_owned(), digest.to_lowercase())),
            _ => anyhow::bail!("line {number} of {} is not a user and a digest", path.display()),
        }
    }
    Ok(users)
}

impl Access {
    pub(super) fn new(owner: Option<u32>, folder: PathBuf, max_clients: usize) -> Self {
        Self { owner, folder, permits: Arc::new(Semaphore::new(max_clients)), max_clients }
    }

    /// The TLS configuration for a TCP port. TCP is never served without TLS.
    pub(super) fn tls(&self) -> Result<ServerTlsConfig> {
        let config = || {
            let file = |name, forbidden| read(&self.folder, name, forbidden);
            let identity =
                Identity::from_pem(file(credentials::CERTIFICATE, 0o002)?, file(credentials::KEY, 0o006)?);
            ensure!(!users(&self.folder)?.is_empty(), "{} has no users", self.folder.display());
            let authority = Certificate::from_pem(file(credentials::CA_CERT, 0o002)?);
            let config = ServerTlsConfig::new().identity(identity).client_ca_root(authority);
            Ok(config.client_auth_optional(true).timeout(TLS_TIMEOUT))
        };
        config().context(
            "TCP is served only with TLS and a list of users. Make both with `leakline certs`, and give the \
             daemon's folder to --credentials",
        )
    }

    /// Returns the client's user, and its PID if the kernel reports one.
    pub(super) fn identify<T>(&self, request: &Request<T>) -> Result<(User, Option<Pid>), Status> {
        let tls = request.extensions().get::<TlsConnectInfo<Peer>>();
        let peer = tls.map(TlsConnectInfo::get_ref).or(request.extensions().get());
        let (peer, (user, pid)) = match (peer, tls, peer.and_then(|peer| peer.credentials)) {
            (Some(peer), Some(tls), _) => (peer, (self.authenticate(request, tls)?, None)),
            (Some(peer), None, Some(own)) => {
                let pid = own.pid().and_then(|pid| pid.try_into().ok());
                (peer, (User::peer(own.uid(), own.gid(), pid), pid))
            }
            _ => return Err(Status::unauthenticated("the socket did not say who you are")),
        };
        if !user.is_root() && self.owner.is_some_and(|owner| owner != user.uid) {
            return Err(Status::permission_denied(
                "this daemon is another user's. Leave out --connect to get your own",
            ));
        }
        if !peer.try_admit(&self.permits) {
            return Err(Status::resource_exhausted(format!(
                "the daemon takes {} clients, and at most half of them from one user. Try again later, or raise its --max-clients",
                self.max_clients
            )));
        }
        Ok((user, pid))
    }

    fn authenticate<T>(&self, request: &Request<T>, tls: &TlsConnectInfo<Peer>) -> Result<User, Status> {
        let (header, chain) = (request.metadata().get("authorization"), tls.peer_certs());
        let (what, presented) = match (header, chain.as_deref().and_then(|chain| chain.first())) {
            (Some(header), _) => {
                let parts = header.to_str().unwrap_or_default().split_once(' ');
                let token =
                    parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).unwrap_or_default().1;
                ("token", digest(Credential::Token(token.trim())))
            }
            (None, Some(certificate)) => ("certificate", digest(Credential::Certificate(certificate))),
            (None, None) => {
                return Err(Status::unauthenticated(
                    "a token or a client certificate is needed. Give --credentials the folder that `leakline certs` \
                     made for you, or send `authorization: Bearer TOKEN`",
                ));
            }
        };
        let users = users(&self.folder).map_err(|error| {
            tracing::error!("{error:#}");
            Status::failed_precondition("the daemon cannot read its list of users. See its log")
        })?;
        // Only digests are compared, so the time that this takes reveals nothing about a token.
        let Some((name, _)) = users.into_iter().find(|(_, known)| *known == presented) else {
            return Err(Status::unauthenticated(format!(
                "the daemon does not know your {what}. Have its owner issue one with `leakline certs --user`"
            )));
        };
        UserAccount::find(&name).map(User::from).ok_or_else(|| {
            Status::permission_denied(format!(
                "your {what} is for {name}, who has no account on the daemon's machine. Have one issued for UID:GID"
            ))
        })
    }
}
