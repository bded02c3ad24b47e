//! A daemon over TCP: who gets in, other people's clients, and traces that outlive theirs.

use std::fs;
use std::process::Command;

use leakline_proto::v1::ListTracesRequest;
use leakline_proto::v1::tracer_client::TracerClient;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

fn as_user(lab: &Lab, user: &str, address: &str, words: &str) -> Command {
    lab.leakline(&format!("{words} --connect {address} --credentials fleet/clients/{user}"))
}

fn grpcurl(
    lab: &Lab,
    flags: &str,
    token: Option<&str>,
    address: &str,
    method: &str,
    request: String,
) -> Ended {
    let mut command = lab.command(cached("checkers/bin/grpcurl"), flags);
    command.args(
        token.into_iter().flat_map(|token| ["-H".into(), format!("authorization: Bearer {}", token.trim())]),
    );
    lab.finish(command.args(["-d", &request, address, &format!("leakline.v1.Tracer/{method}")]))
}

#[test]
fn the_daemon_refuses_to_listen_unprotected() {
    let lab = Lab::new();
    let listen = || {
        lab.finish(&mut lab.command(binary("leaklined"), "--listen 127.0.0.1:0 --credentials fleet/daemon"))
    };
    listen().said(2, &["only with TLS", "leakline certs"]);
    lab.finish(&mut lab.leakline("certs fleet")).succeeded();
    lab.finish(&mut lab.leakline("certs fleet")).said(2, &["has credentials already", "--force"]);
    lab.finish(&mut lab.command("chmod", "o+r fleet/daemon/key.pem")).succeeded();
    listen().said(2, &["key.pem is open to every user"]);
    lab.finish(&mut lab.command("chmod", "o-r fleet/daemon/key.pem")).succeeded();
    fs::write(lab.path("fleet/daemon/users"), "# nobody yet\n").unwrap();
    listen().said(2, &["has no users"]);
}

#[test]
fn grpcurl_traces_by_reflection_and_each_intruder_is_refused() {
    let lab = Lab::new();
    let ((_daemon, address), mut job) = (lab.daemon_on_tcp(""), lab.trainer("leak"));
    let [root, nobody] = ["root", "nobody"].map(|user| lab.read(&format!("fleet/clients/{user}/token")));
    let (tls, request) = (
        "-cacert fleet/ca.pem",
        format!(r#"{{"pid": {}, "outputRegex": "^epoch", "epochs": 4}}"#, job.pid()),
    );
    let start = |flags: &str, token: Option<&str>| {
        grpcurl(&lab, flags, token, &address, "StartTrace", request.clone())
    };
    start(tls, None).said(64 + 16, &["Unauthenticated", "a token or a client certificate is needed"]);
    start(tls, Some(&root[1..])).said(64 + 16, &["does not know your token"]);
    start("-plaintext -connect-timeout 2", Some(&root)).said(1, &["Failed to dial"]);
    start(tls, Some(&nobody)).said(64 + 7, &["PermissionDenied", "belongs to another user"]);

    assert!(!is_probed(job.pid()));

    let by_certificate = format!("{tls} -cert fleet/clients/root/cert.pem -key fleet/clients/root/key.pem");
    let trace: Value = serde_json::from_str(&start(&by_certificate, None).succeeded().stdout).unwrap();
    job.go();
    let watch = |token| {
        grpcurl(&lab, tls, Some(token), &address, "WatchTrace", format!(r#"{{"id": {}}}"#, trace["id"]))
    };
    assert!(watch(&root).succeeded().stdout.matches(r#""bytes": "2097152""#).count() >= 4);
    watch(&nobody).said(64 + 5, &["no trace with that id"]);

    lab.finish(&mut lab.leakline("certs fleet --user root --force")).succeeded();
    watch(&root).said(64 + 16, &["does not know your token"]);
    lab.finish(&mut as_user(&lab, "root", &address, "traces")).succeeded();
    lab.finish(&mut lab.leakline("certs other")).succeeded();
    lab.finish(&mut lab.leakline(&format!("traces --connect {address} --credentials other/clients/root")))
        .said(2, &["certificate", "that made the daemon's"]);
}

#[test]
fn grpcio_traces_by_reflection_and_by_the_proto_files() {
    let lab = Lab::new();
    let (_daemon, address) = lab.daemon_on_tcp("");
    for source in ["reflection".into(), in_project("proto")] {
        let (mut job, mut command) = (lab.trainer("leak"), lab.python("clients", "grpc_client.py", ""));
        let mut client =
            lab.start(command.arg(source).args([&address, "fleet/clients/root", &job.pid().to_string()]));
        client.await_text("started");
        job.go();
        assert_eq!(client.finish().succeeded().stdout, format!("started\n{}", "2097152\n".repeat(3)));
    }
}

#[test]
fn a_trace_outlives_its_clients_and_its_recording_the_daemon() {
    let lab = Lab::new();
    let ((daemon, address), mut job) = (lab.daemon_on_tcp("--state-dir kept"), lab.trainer("leak"));
    let leakline = |words: String| as_user(&lab, "root", &address, &words);
    let id =
        lab.finish(&mut leakline(format!("attach {} --detach {EPOCH_LINE}", job.pid()))).succeeded().stdout;
    let mut stalled = lab.start(&mut leakline(format!("follow {id} -o stalled")));
    stalled.await_text("recording to");
    stalled.signal(Signal::STOP);
    job.go();
    let mut brief = lab.start(&mut leakline(format!("follow {id} -o brief")));
    brief.await_text("#6 ");
    assert!(brief.interrupt().said(0, &["left to the daemon"]).stdout.starts_with("LEAK"));

    let jobs = |user| lab.finish(&mut as_user(&lab, user, &address, "ps")).succeeded().stdout;
    assert!(jobs("root").contains(id.trim()) && !jobs("nobody").contains("trainer leak"));
    lab.finish(&mut leakline(format!("fetch {id} -o so-far"))).succeeded();
    lab.finish(&mut leakline(format!("detach {id}"))).succeeded();
    stalled.signal(Signal::CONT);
    stalled.finish().succeeded();
    daemon.interrupt().succeeded();

    let (_daemon, address) = lab.daemon_on_tcp("--state-dir kept");
    lab.finish(&mut as_user(&lab, "nobody", &address, &format!("fetch {id}")))
        .said(2, &["no trace of yours"]);
    lab.finish(&mut as_user(&lab, "root", &address, &format!("fetch {id} -o {RECORDING}"))).succeeded();
    let [whole, stalled, brief, so_far] =
        [RECORDING, "stalled", "brief", "so-far"].map(|name| fs::read(lab.path(name)).unwrap());
    assert!(
        whole == stalled
            && whole.starts_with(&so_far)
            && so_far.starts_with(&brief)
            && so_far.len() < whole.len()
    );
    let report = lab.report();
    assert!(
        report
            .verdict("leak")
            .labels()
            .iter()
            .zip(1..)
            .all(|(label, number)| *label == format!("epoch {number}"))
    );
}

#[test]
fn a_command_is_traced_over_tcp_only_by_its_own_machines_daemon() {
    let lab = Lab::new();
    let (_daemon, address) = lab.daemon_on_tcp("");
    lab.build("trainer.c", "");
    let mut check = as_user(&lab, "root", &address, "check");
    check.args("-- ./trainer leak write 8".split(' '));
    lab.finish(&mut check).said(1, &["trainer.c"]);
    let mut elsewhere = lab.command("unshare", "--pid --fork --mount-proc");
    lab.finish(elsewhere.arg(check.get_program()).args(check.get_args())).said(2, &["on another machine"]);
}

#[tokio::test]
async fn clients_and_messages_beyond_the_limits_are_refused() {
    let lab = Lab::new();
    let (_daemon, address) = lab.daemon("--max-clients 1");
    let mut first = TracerClient::connect(address.clone()).await.unwrap();
    first.list_traces(ListTracesRequest {}).await.unwrap();
    let mut second = TracerClient::connect(address).await.unwrap();
    let refusal = second.list_traces(ListTracesRequest {}).await.unwrap_err();
    assert!(refusal.code() == tonic::Code::ResourceExhausted && refusal.message().contains("--max-clients"));
    let huge = leakline_proto::v1::StopTraceRequest { id: "x".repeat(1 << 20) };
    assert_eq!(first.stop_trace(huge).await.unwrap_err().code(), tonic::Code::OutOfRange);
    drop(first);
    let seated = async { while second.list_traces(ListTracesRequest {}).await.is_err() {} };
    tokio::time::timeout(std::time::Duration::from_secs(60), seated).await.unwrap();
}
