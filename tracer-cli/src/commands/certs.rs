//! `leakline certs` creates and renews a certificate authority, the daemon's certificate and each user's credentials.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use leakline_proto::credentials::{Credential, SERVER_NAME, TOKEN, USERS, UserEntry, digest};
use tracer_host::account::UserAccount;

use crate::args::CertsArgs;
use crate::files::authority::{Authority, DAY, save};
use crate::files::input;
use crate::launch::sudo;
use crate::terminal::OutStream;

/// The file that keeps the names given with `--host`, one on each line.
const HOSTS: &str = "hosts";
/// Every daemon's certificate has this name, so that one certificate serves a fleet whose addresses change.
const DAEMON: &str = "leaklined";

fn current_user() -> String {
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let account = sudo::invoker().or_else(|| UserAccount::find(&uid.to_string()));
    account.and_then(|account| account.login).map_or(format!("{uid}:{gid}"), |(name, _)| name)
}

pub(crate) fn certs(args: &CertsArgs) -> Result<u8> {
    let (daemon, clients) = (args.folder.join("daemon"), args.folder.join("clients"));
    let is_new = !daemon.join(USERS).exists();
    ensure!(
        !(is_new && args.renew),
        "{} has nothing to renew. Give the folder that `leakline certs` made",
        args.folder.display()
    );
    let list = if is_new { String::new() } else { input::read_text(&daemon.join(USERS), "certs")? };
    let mut list = UserList(list.lines().map(str::to_owned).collect());
    // Access that was given for a time is not brought back unless the user is named.
    let current = list.users(|entry| !entry.has_expired());
    let lapsed = Vec::from_iter(
        list.users(|entry| !current.contains(&entry.user) && args.renew && args.users.is_empty()),
    );
    let users = match &args.users[..] {
        [] if args.renew => current.into_iter().collect(),
        [] if is_new || args.names.is_empty() => vec![current_user()],
        users => users.to_vec(),
    };
    for name in users.iter().chain(&args.names) {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@*".contains(c));
        let is_name = is_plain && !name.is_empty() && !name.starts_with('.');
        ensure!(is_name, "`{name}` is not a user or host name. Give each its own flag, without spaces");
    }
    for user in &users {
        let is_taken = clients.join(user).exists() && !args.force && !args.renew;
        ensure!(
            !is_taken,
            "{user} has credentials already. Add another with --user, or replace these with --force"
        );
        ensure!(
            !args.renew || list.users(|_| true).contains(user),
            "{user} has no credentials to renew. Leave out --renew"
        );
    }
    let expires = SystemTime::now() + DAY * args.days.into();
    let (authority, mut text) = (Authority::of(&args.folder, expires, args.renew)?, String::new());
    if is_new || !args.names.is_empty() || args.renew && args.users.is_empty() {
        let earlier = fs::read_to_string(args.folder.join(HOSTS)).unwrap_or_default();
        let hosts =
            BTreeSet::from_iter(earlier.split_whitespace().chain(args.names.iter().map(String::as_str)));
        let names = [DAEMON, "localhost", "127.0.0.1", "::1"].into_iter().chain(hosts.iter().copied());
        authority.issue(&daemon, DAEMON, names.map(String::from).collect())?;
        save(&args.folder, HOSTS, &hosts.iter().flat_map(|host| [*host, "\n"]).collect::<String>())?;
    }
    for user in &users {
        let (folder, old) = (clients.join(user), list.take(user));
        let entry = |credential: Credential<'_>| UserEntry {
            user: user.clone(),
            digest: digest(credential),
            expires: Some(expires),
        };
        // What has been revoked, by the removal of its line, stays revoked.
        if !args.renew || old.iter().any(|(entry, _)| entry.is_certificate()) {
            list.add(entry(Credential::Certificate(authority.issue(&folder, user, Vec::new())?.der())));
            save(&folder, SERVER_NAME, &format!("{DAEMON}\n"))?;
        }
        if args.renew {
            let line = |(entry, comment): (_, String)| Some(format!("{}{comment}", renewed(entry, expires)?));
            list.0.extend(old.into_iter().filter_map(line));
        } else {
            list.add(entry(Credential::Token(&new_token(&folder)?)));
        }
        text += &format!("{}\n", folder.display());
        text +=
            &format!("    Copy it to ~/.config/leakline for {user}, who can then use --connect HOST:7457\n");
    }
    text.extend(
        lapsed.iter().map(|user| {
            format!("The credentials of {user} have expired. To renew them, add --user {user}\n")
        }),
    );
    save(&daemon, USERS, &(list.0.join("\n") + "\n"))?;
    let advice = match is_new {
        true => {
            "Copy it to /etc/leakline/daemon on each node, and start `leaklined --listen 0.0.0.0:7457` there"
        }
        false => "Copy it to /etc/leakline/daemon on each node. A running daemon needs no restart",
    };
    let expiry = format!(
        "The new credentials expire at {}. Renew them with --renew.",
        humantime::format_rfc3339_seconds(expires)
    );
    OutStream::Stdout.emit(&format!("{}\n    {advice}\n{text}{expiry}\n", daemon.display()))?;
    Ok(0)
}

fn new_token(folder: &Path) -> Result<String> {
    let mut secret = [0; 32];
    rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
    let token = hex::encode(secret);
    save(folder, TOKEN, &format!("{token}\n")).map(|()| token)
}

/// A token lasts longer. An old certificate stays until its own end, so that users can copy the new one at leisure.
fn renewed(entry: UserEntry, expires: SystemTime) -> Option<UserEntry> {
    let expires =
        Some(entry.expires.filter(|&old| entry.is_certificate() || old > expires).unwrap_or(expires));
    Some(UserEntry { expires, ..entry }).filter(|entry| !(entry.is_certificate() && entry.has_expired()))
}

/// The lines of the daemon's list of users. Comments and other users' lines stay as they are.
struct UserList(Vec<String>);

impl UserList {
    fn entry(line: &str) -> Option<UserEntry> {
        UserEntry::parse(line).ok()?
    }

    fn users(&self, is_wanted: impl Fn(&UserEntry) -> bool) -> BTreeSet<String> {
        self.0.iter().filter_map(|line| Some(Self::entry(line).filter(&is_wanted)?.user)).collect()
    }

    /// Removes a user's entries, and returns each with the comment that followed it.
    fn take(&mut self, user: &str) -> Vec<(UserEntry, String)> {
        let lines = self.0.extract_if(.., |line| Self::entry(line).is_some_and(|entry| entry.user == user));
        let comment =
            |line: &str| line.split_once('#').map(|(_, text)| format!(" #{text}")).unwrap_or_default();
        lines.filter_map(|line| Some((Self::entry(&line)?, comment(&line)))).collect()
    }

    fn add(&mut self, entry: UserEntry) {
        self.0.push(entry.to_string());
    }
}
