//! The Containerfile, built on an image made here, and the Kubernetes example's two containers run from it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use serde_json::Value;
use supervise_integration::container::Podman;
use supervise_integration::rootfs::Rootfs;
use supervise_integration::*;

/// The base has busybox, and the libraries that a binary which is not static needs.
fn build(podman: &Podman, scene: &Scene) {
    let base = Rootfs::new(scene.work.join("base"));
    base.busybox();
    base.copy_libraries(binary());
    let prepare = "for name in $(busybox --list); do ln -s busybox base/bin/$name 2> /dev/null || true; done
        tar -C base -cf base.tar .; mkdir context; strip -o context/supervise ../../bin/supervise";
    scene.plain(prepare).ok();
    scene.run(podman.command(&["import", "--quiet", "base.tar", "base"]).current_dir(&scene.work)).ok();
    let flags = "build --quiet --pull-never --network none --layers=false --build-arg BASE=base --tag supervised \
        --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 --file";
    let mut build: Command = podman.command(&flags.split(' ').collect::<Vec<&str>>());
    scene.run(build.arg(repository().join("Containerfile")).arg(scene.work.join("context"))).ok();
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect()
}

/// `podman run` as the kubelet would start `container`, up to its arguments. Each volume is a folder of the scene.
fn as_in_pod(podman: &Podman, scene: &Scene, pod: &Value, container: &Value, name: Option<&str>) -> Command {
    let (context, group) = (&container["securityContext"], &pod["securityContext"]["fsGroup"]);
    let mut run: Command = podman.run(name);
    run.args(["--read-only-tmpfs=false", "--passwd=false", "--security-opt=no-new-privileges"]);
    run.args([format!("--user={}:{}", context["runAsUser"], context["runAsGroup"]), format!("--group-add={group}")]);
    for mount in container["volumeMounts"].as_array().unwrap() {
        let folder = scene.work.join(mount["name"].as_str().unwrap());
        fs::create_dir_all(&folder).unwrap();
        chown(&folder, None, Some(group.as_u64().unwrap() as u32)).unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o2775)).unwrap();
        let access: &str = if mount["readOnly"] == true { "ro" } else { "rw" };
        run.arg(format!("--volume={}:{}:{access}", folder.display(), mount["mountPath"].as_str().unwrap()));
    }
    run
}

#[test]
fn the_image_runs_the_main_job_and_the_kubernetes_examples_containers() {
    let Some(podman) = Podman::new() else { return };
    let scene = Scene::new(User::Current);
    build(&podman, &scene);
    let job: String = fs::read_to_string(repository().join("packaging/main-job.sh")).unwrap();
    let flags = ["--read-only=false", "--entrypoint=sh", "supervised", "-c", &job];
    scene.run(podman.run(None).args(flags)).ok();

    let convert = "import json, sys, yaml; json.dump(yaml.safe_load(open(sys.argv[1])), sys.stdout)";
    let example = repository().join("examples/kubernetes/job.yaml");
    let json: String = scene.run(scene.command("/usr/bin/python3").args(["-c", convert]).arg(example)).ok().stdout;
    let pod: &Value = &serde_json::from_str::<Value>(&json).unwrap()["spec"]["template"]["spec"];
    let (sidecar, agent) = (&pod["initContainers"][0], &pod["containers"][0]);
    let session = |script: &str| {
        let flags = words(&agent["args"]).into_iter().take_while(|word| *word != "--");
        let mut run: Command = as_in_pod(&podman, &scene, pod, agent, None);
        scene.run(run.arg("supervised").args(flags).args(["--", "sh", "-c", script]))
    };
    session("touch ran").exits(125).says("no session starts without it");

    let mut run: Command = as_in_pod(&podman, &scene, pod, sidecar, Some("collector"));
    let collector = scene.start(run.arg("supervised").args(words(&sidecar["args"])));
    wait_until("it listens", || scene.has("socket/collector.sock"));
    scene.run(podman.command(&["exec", "collector"]).args(words(&sidecar["startupProbe"]["exec"]["command"]))).ok();
    scene.write("project/.env", SECRET);
    session("id -u; echo a > made; cat .env").failed().prints("1000\n").says("rule secrets");
    let tamper = ["--entrypoint=rm", "supervised", "/run/supervise/collector.sock"];
    scene.run(as_in_pod(&podman, &scene, pod, agent, None).args(tamper)).exits(1).says("Read-only");
    scene.run(&mut podman.command(&["stop", "--time", "600", "collector"])).ok();
    collector.finish().exits(143);

    scene.cli(&["audit", "verify", "--dir", "trails/trails"]).ok().says("1000/").says("intact");
    let kept = "grep -l '\"rule\":\"secrets\"' trails/trails/1000/*/audit.jsonl | xargs stat -c %u";
    scene.plain(kept).ok().prints("2000\n");
    assert!(scene.has("project/made") && !scene.has("project/ran"));
}
