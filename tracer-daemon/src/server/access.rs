//! Identifies a client, by its Unix socket's credentials or by a token or certificate.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use leakline_proto::credentials::{self, Credential, UserEntry, digest};
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;
use tonic::transport::server::TlsConnectInfo;
use tonic::{Request, Status};
use tracer_host::account::UserAccount;
use tracer_model::Pid;

use super::connection::Peer;
use super::tls::Tls;
use crate::ipc::requests::User;
use crate::system::lock;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) struct Access {
    /// The only user besides root whom a private daemon serves.
    owner: Option<u32>,
    folder: PathBuf,
    permits: Arc<Semaphore>,
    max_clients: usize,
    /// The last valid configuration, with the texts that it was made from.
    tls: Mutex<Option<([String; 3], Tls)>>,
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

/// Reads the list of users. It is read at each request, so removing a line acts at once.
fn users(folder: &Path) -> Result<Vec<UserEntry>> {
    let (text, path) = (read(folder, credentials::USERS, 0o002)?, folder.join(credentials::USERS));
    let parse = |(line, number)| {
        UserEntry::parse(line)
            .map_err(|problem| anyhow!("line {number} of {} {problem}", path.display()))
            .transpose()
    };
    text.lines().zip(1..).filter_map(parse).collect()
}

impl Access {
    pub(super) fn new(owner: Option<u32>, folder: PathBuf, max_clients: usize) -> Self {
        Self {
            owner,
            folder,
            permits: Arc::new(Semaphore::new(max_clients)),
            max_clients,
            tls: Mutex::default(),
        }
    }

    /// Checks that a TCP port can be served, which is never done without TLS.
    pub(super) fn check_credentials(&self) -> Result<()> {
        let check = || {
            self.reload_tls()?;
            ensure!(!users(&self.folder)?.is_empty(), "{} has no users", self.folder.display());
            Ok(())
        };
        check().context(
            "TCP is served only with TLS and a list of users. Make both with `leakline certs`, and give the \
             daemon's folder to --credentials",
        )
    }

    fn reload_tls(&self) -> Result<()> {
        let file = |name, forbidden| read(&self.folder, name, forbidden);
        let texts = [
            file(credentials::CA_CERT, 0o002)?,
            file(credentials::CERTIFICATE, 0o002)?,
            file(credentials::KEY, 0o006)?,
        ];
        let mut known = lock(&self.tls);
        if known.as_ref().is_none_or(|(known, _)| *known != texts) {
            *known = Some((texts.clone(), Tls::new(&texts)?));
        }
        Ok(())
    }

    /// Returns the TLS configuration for a new connection. A renewed certificate takes effect without a restart, and
    /// the old one serves for as long as the files are only half copied.
    pub(super) fn tls(&self) -> Option<Tls> {
        let _ = self.reload_tls().inspect_err(|error| tracing::debug!("{error:#}"));
        lock(&self.tls).as_ref().map(|(_, tls)| tls.clone())
    }

    /// Returns the client's user, and its PID if the kernel reports one.
    pub(super) fn identify<T>(&self, request: &Request<T>) -> Result<(User, Option<Pid>), Status> {
        let tls = request.extensions().get::<TlsConnectInfo<Peer>>();
        let peer = tls.map(TlsConnectInfo::get_ref).or(request.extensions().get());
        let (peer, (user, pid)) = match (peer, tls, peer.and_then(|peer| peer.credentials)) {
            (Some(peer), Some(tls), _) => {
                let header = request.metadata().get("authorization").map(|value| value.as_bytes());
                (peer, (self.authenticate(header, &tls.peer_certs().unwrap_or_default())?, None))
            }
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

    /// Finds the user by the value of an `authorization` header, or else by the certificates of a TLS connection.
    pub(super) fn authenticate(
        &self,
        header: Option<&[u8]>,
        chain: &[CertificateDer<'_>],
    ) -> Result<User, Status> {
        if let Some((own, others)) = chain.split_first() {
            let tls = self.tls().ok_or_else(|| Status::internal("the daemon has no authority"))?;
            let refused =
                |error| Status::unauthenticated(format!("your certificate {}", credentials::refusal(&error)));
            tls.check_client(own, others).map_err(refused)?;
        }
        let (what, presented) = match (header, chain.first()) {
            (Some(header), _) => {
                let parts = str::from_utf8(header).unwrap_or_default().split_once(' ');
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
        let Some(entry) = users.into_iter().find(|entry| entry.digest == presented) else {
            return Err(Status::unauthenticated(format!(
                "the daemon does not know your {what}. Have its owner issue one with `leakline certs --user`"
            )));
        };
        if entry.has_expired() {
            return Err(Status::unauthenticated(format!("your {what} has expired. {}", credentials::RENEW)));
        }
        let name = entry.user;
        UserAccount::find(&name).map(User::from).ok_or_else(|| {
            Status::permission_denied(format!(
                "your {what} is for {name}, who has no account on the daemon's machine. Have one issued for UID:GID"
            ))
        })
    }
}
