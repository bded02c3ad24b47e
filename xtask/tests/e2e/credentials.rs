//! Tests how credentials expire and are renewed, and who may read the metrics.

use std::fs;

use crate::support::*;

fn certs(dir: &TestDir, words: &str) {
    dir.finish(&mut dir.leakline(&format!("certs {words}"))).succeeded();
}

fn traces(dir: &TestDir, address: &str, folder: &str) -> Exited {
    dir.finish(&mut dir.leakline(&format!("traces --connect {address} --credentials {folder}")))
}

/// Copies some files of one user's folder to another folder.
fn copy(dir: &TestDir, from: &str, names: &str, to: &str) {
    fs::create_dir_all(dir.path(to)).unwrap();
    for name in names.split(' ') {
        fs::copy(dir.path(from).join(name), dir.path(to).join(name)).unwrap();
    }
}

#[test]
fn certificates_last_a_year_by_default() {
    let dir = TestDir::new();
    certs(&dir, "fleet --user root");
    for file in ["daemon/cert.pem", "clients/root/cert.pem"] {
        let lasts = |days: u32| {
            let words = format!("x509 -noout -in fleet/{file} -checkend {}", days * 24 * 3600);
            dir.finish(&mut dir.command("openssl", &words)).code == 0
        };
        assert!(lasts(364) && !lasts(366), "{file}");
    }
}

#[test]
fn expired_credentials_are_refused_until_they_are_renewed_without_a_restart() {
    let (dir, own) = (TestDir::new(), "fleet/clients/root");
    certs(&dir, "fleet --user root --user nobody --days 0");
    let (_daemon, address) = dir.daemon_on_tcp("");
    traces(&dir, &address, own).assert_exit(2, &["certificate of the daemon", "has expired", "--renew"]);
    certs(&dir, "fleet --host gpu-7");
    traces(&dir, &address, own).assert_exit(2, &["your certificate has expired", "--renew"]);
    copy(&dir, own, "ca.pem server-name token", "token-only");
    traces(&dir, &address, "token-only").assert_exit(2, &["your token has expired", "--renew"]);

    let list = dir.read("fleet/daemon/users");
    let without_nobody = Vec::from_iter(list.lines().filter(|line| line.starts_with("root"))).join("\r\n");
    fs::write(dir.path("fleet/daemon/users"), format!("\u{feff}{without_nobody} # for CI")).unwrap();
    certs(&dir, "fleet --renew");
    traces(&dir, &address, "token-only").assert_exit(2, &["your token has expired"]);
    certs(&dir, "fleet --renew --user root --days 3");
    traces(&dir, &address, own).assert_exit(0, &["expires within 14 days"]);
    traces(&dir, &address, "token-only").succeeded();
    let list = dir.read("fleet/daemon/users");
    assert!(!list.contains("nobody") && list.contains("Z # for CI\n"), "{list}");

    copy(&dir, own, "ca.pem server-name cert.pem key.pem", "not-yet-copied");
    certs(&dir, "fleet --renew");
    traces(&dir, &address, "not-yet-copied").succeeded();
    assert!(!traces(&dir, &address, own).succeeded().stderr.contains("expires"));
}

#[test]
fn a_certificate_from_another_authority_is_called_that() {
    let dir = TestDir::new();
    let (_daemon, address) = dir.daemon_on_tcp("");
    certs(&dir, "other --user root");
    let own = "other/clients/root";
    traces(&dir, &address, own).assert_exit(2, &["certificate of the daemon", "is from another authority"]);
    copy(&dir, "fleet", "ca.pem", own);
    traces(&dir, &address, own).assert_exit(2, &["your certificate is from another authority"]);
}

#[test]
fn metrics_beyond_loopback_need_credentials_and_show_only_the_users_own_traces() {
    let dir = TestDir::new();
    let job = dir.trainer("leak");
    certs(&dir, "fleet --user root --user nobody");
    let script = format!(
        r#"ip link set lo up
        timeout 60 leaklined --listen unix:socket --metrics 0.0.0.0:9457 --credentials absent 2>&1
        leaklined --listen unix:other --metrics 0.0.0.0:9458 --credentials fleet/daemon 2> log &
        until grep -q listening log; do sleep 0.05; done
        leakline attach {} --detach --connect unix:other > /dev/null
        get() {{ curl -s --noproxy '*' --cacert fleet/ca.pem "$@" | grep -E '^leakline_traces|needed|know' || echo nothing; }}
        url=https://localhost:9458/metrics
        get http://localhost:9458/metrics
        get $url
        get $url -H 'authorization: Bearer 00'
        get $url -H "authorization: Bearer $(cat fleet/clients/nobody/token)"
        get $url --cert fleet/clients/root/cert.pem --key fleet/clients/root/key.pem"#,
        job.pid()
    );
    let output = dir.finish(dir.client("unshare", "--net sh -c").arg(script)).succeeded().stdout;
    let expected = ["no loopback address", "nothing", "is needed", "does not know", "running 0", "running 1"];
    assert!(
        output.lines().count() == 6 && output.lines().zip(expected).all(|(line, it)| line.contains(it)),
        "{output}"
    );
}
