//! One job on several machines, which are namespaces here.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// A host name, a network and PIDs of its own. All that runs in it ends with it.
struct Machine<'a> {
    lab: &'a Lab,
    holder: Process,
}

impl<'a> Machine<'a> {
    fn new(lab: &'a Lab, name: &str) -> Self {
        let mut command = lab.command("unshare", "--net --uts --pid --mount-proc --kill-child sh -c");
        Self {
            lab,
            holder: lab
                .ready(command.arg(format!("hostname {name} && ip link set lo up && echo ready && read _"))),
        }
    }

    /// `command`, on this machine.
    fn run(&self, command: &Command) -> Command {
        let pid = self.holder.pid();
        let mut inside = self.lab.command(
            "nsenter",
            &format!("-t {pid} --net --uts --mount --wd --pid=/proc/{pid}/ns/pid_for_children"),
        );
        inside.arg(command.get_program()).args(command.get_args());
        inside
    }

    fn ip(&self, words: &str) {
        self.lab
            .finish(&mut self.lab.command("nsenter", &format!("-t {} --net ip {words}", self.holder.pid())))
            .succeeded();
    }

    /// A cable, at whose ends this is 10.0.NET.1 and the other 10.0.NET.2.
    fn link(&self, other: &Self, net: u8) {
        self.ip(&format!("link add net{net} type veth peer name net{net} netns {}", other.holder.pid()));
        for (end, machine) in [(1, self), (2, other)] {
            machine.ip(&format!("address add 10.0.{net}.{end}/24 dev net{net}"));
            machine.ip(&format!("link set net{net} up"));
        }
    }
}

#[test]
fn intervals_do_not_use_up_the_epochs_that_are_awaited() {
    let (lab, other) = (Lab::new(), Lab::new());
    let [(_first, loud), (_second, silent)] = [&lab, &other].map(|lab| lab.daemon(""));
    let mut jobs = [lab.trainer("steady"), lab.trainer("leak none")];
    let [printing, leaking] = jobs.each_ref().map(Process::pid);
    let words =
        format!("attach {printing} {leaking} --connect {loud} --connect {silent} {EPOCH_LINE} --epochs 4");
    let mut tracer = lab.start(&mut lab.leakline(&words));
    tracer.await_text("-2: recording to");
    jobs[1].go();
    tracer.await_text("-2: #6 ");
    jobs[0].go();
    let report = tracer.finish().succeeded().stdout;
    assert!(report.starts_with("LEAK") && report.contains("4 epochs, from the job's output"), "{report}");
}

#[test]
fn a_node_that_drops_out_is_reported_and_the_rest_go_on() {
    let (lab, other) = (Lab::new(), Lab::new());
    std::os::unix::fs::symlink(lab.path("fleet"), other.path("fleet")).unwrap();
    let [(_daemon, address), (doomed, lost)] = [&lab, &other].map(|lab| lab.daemon_on_tcp(""));
    let mut jobs = [lab.trainer("leak write 400 300"), lab.trainer("steady write 400 300")];
    let [leaky, steady] = jobs.each_ref().map(Process::pid);
    let mut tracer = lab.start(&mut lab.leakline(&format!(
        "attach {leaky} {steady} 1 --connect {address} --connect {lost} --connect unix:absent --credentials fleet/clients/root \
         --reconnect 1s --epochs 8 --format json"
    )));
    ["127.0.0.1-1: recording to", "127.0.0.1-2: recording to"]
        .into_iter()
        .for_each(|text| tracer.await_text(text));
    jobs.iter_mut().for_each(Process::go);
    tracer.await_text("127.0.0.1-2: #1 ");
    drop(doomed);
    let text = tracer.finish().said(0, &["The other nodes go on"]).stdout;
    let report = Report { json: serde_json::from_str(&text).unwrap(), text };
    report
        .verdict("leak")
        .site(0, "trainer.c", "row")
        .notice("node_lost", "127.0.0.1-2 dropped out: the connection broke");
    report
        .notice("node_lost", "cannot reach a daemon at unix:absent")
        .check(report["nodes"][0]["epochs"] == 8, "all epochs");
}

mod long {
    use super::*;

    #[test]
    fn two_nodes_of_torchrun_give_one_report_though_a_link_is_cut() {
        let lab = Lab::new();
        let [laptop, first, second] = ["laptop", "gpu-a", "gpu-b"].map(|name| Machine::new(&lab, name));
        [(&laptop, &first, 1), (&laptop, &second, 2), (&first, &second, 3)]
            .into_iter()
            .for_each(|(a, b, net)| a.link(b, net));
        lab.finish(&mut lab.leakline("certs fleet")).succeeded();
        let start = |(rank, node): (u32, &Machine<'_>)| {
            let mut daemon =
                lab.start(&mut node.run(
                    &lab.command(binary("leaklined"), "--listen 0.0.0.0:7457 --credentials fleet/daemon"),
                ));
            daemon.await_text("listening on");
            let words =
                format!("-m torch.distributed.run --nnodes=2 --node-rank={rank} --master-addr=10.0.3.1");
            let mut torchrun = node.run(
                lab.command(cached("torch/bin/python"), &words).arg(fixture("torch_job.py")).arg("nodes"),
            );
            (daemon, lab.start(torchrun.env("GLOO_SOCKET_IFNAME", "net3")))
        };
        let mut nodes = [(0, &first), (1, &second)].map(start);
        nodes[0].1.await_text("epoch 2");

        fs::write(lab.path("hosts"), "\u{feff}10.0.1.2 slots=1\r\n10.0.2.2 slots=1\r\n").unwrap();
        let leakline = |words: &str| {
            laptop.run(&lab.leakline(&format!("{words} --hosts hosts --credentials fleet/clients/root")))
        };
        let mut tracer = lab
            .start(&mut leakline(&format!("attach --match torch_job.py {EPOCH_LINE} -o %h --format json")));
        tracer.await_text("10.0.2.2: #1 ");
        second.ip("link set net2 down");
        tracer.await_text("10.0.2.2: the connection broke");
        second.ip("link set net2 up");
        tracer.await_text("10.0.2.2: #9 ");
        let ids: Value =
            serde_json::from_str(&lab.finish(&mut leakline("traces --format json")).succeeded().stdout)
                .unwrap();
        let ids = [0, 1].map(|index| ids[index]["trace"].as_str().unwrap()).join(" ");
        lab.finish(&mut leakline(&format!("detach {ids}"))).succeeded();
        let json =
            serde_json::from_str(&tracer.finish().said(0, &["the connection is back"]).stdout).unwrap();

        let view = |flags| {
            lab.finish(&mut lab.leakline(&format!("report 10.0.1.2 10.0.2.2 {flags}"))).succeeded().stdout
        };
        let report = Report { json, text: view("") };
        report.verdict("leak").clock("output").site(0, "torch_job.py", "kept").rate(0, 4 * MIB, 25);
        report.check(
            report.text.contains("(2 nodes, 2 ranks)") && report.text.contains("in rank 1 on gpu-b"),
            "the place",
        );
        assert_eq!(
            [&report["findings"][0]["nodes"], &report["findings"][0]["roles"]],
            [&json!(["gpu-b"]), &json!(["rank 1"])]
        );
        assert_eq!(report.json, serde_json::from_str::<Value>(&view("--format json")).unwrap());
        lab.finish(&mut leakline(&format!("fetch {ids} -o %h.fetched"))).succeeded();
        assert!(
            fs::read(lab.path("10.0.2.2")).unwrap() == fs::read(lab.path("10.0.2.2.fetched")).unwrap(),
            "a gap or a duplicate"
        );
    }
}
