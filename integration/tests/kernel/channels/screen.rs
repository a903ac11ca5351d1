//! A private display and session bus, with dunst on them.

use std::process::Command;

use super::*;

const BUS: &str = r#"<busconfig><type>session</type><listen>unix:path=SOCKET</listen><policy context="default">
<allow send_destination="*" eavesdrop="true"/><allow eavesdrop="true"/><allow own="*"/></policy></busconfig>"#;
/// The menu picks the line that `~/choice` names.
const DUNST: &str = "[global]\norigin = top-left\noffset = 0x0\nwidth = 500\nmarkup = full\ndmenu = HOME/menu
mouse_left_click = do_action\nmouse_right_click = close_current\n";
const MENU: &str = "#!/bin/sh\ntee ~/offered | grep -F \"#$(cat ~/choice) (\" | tail -n 1\n";

pub struct Screen<'a> {
    scene: &'a Scene,
    pub bus: String,
    display: String,
    servers: Vec<Running>,
}

impl<'a> Screen<'a> {
    pub fn bus_alone(scene: &'a Scene) -> Self {
        scene.write("../bus.conf", BUS.replace("SOCKET", scene.home.join("bus").to_str().unwrap()));
        let (daemon, bus) = serve(scene, "bus", "dbus-daemon --config-file bus.conf --print-address");
        Self { scene, bus, display: String::new(), servers: vec![daemon] }
    }

    pub fn new(scene: &'a Scene) -> Self {
        let mut screen = Self::bus_alone(scene);
        // Its abstract socket leaves nothing behind when it is killed.
        let (server, number) = serve(scene, "x", "Xvfb -displayfd 1 -nolisten unix -noreset -screen 0 640x400x24");
        screen.display = format!(":{number}");
        scene.write("../dunstrc", DUNST.replace("HOME", scene.home.to_str().unwrap()));
        scene.write("../menu", MENU);
        scene.plain("chmod +x ~/menu").ok();
        let dunst = scene.start(&mut screen.command("exec dunst -config ~/dunstrc"));
        wait_until("dunst answers", || screen.run("dunstctl count").status == 0);
        screen.servers.splice(..0, [dunst, server]);
        screen
    }

    fn command(&self, script: &str) -> Command {
        let mut command = self.scene.command("bash");
        command.args(["-ec", script]).env("DBUS_SESSION_BUS_ADDRESS", &self.bus).env("DISPLAY", &self.display);
        command
    }

    pub fn run(&self, script: &str) -> Ran {
        self.scene.run(&mut self.command(script))
    }

    pub fn session(&self, script: &str) -> Running {
        self.scene.attended(self.scene.session(&[], script).env("DBUS_SESSION_BUS_ADDRESS", &self.bus))
    }

    pub fn shown(&self) -> usize {
        self.run("dunstctl count displayed").ok().stdout.trim().parse().unwrap()
    }

    /// Starts a session, and waits for its notification.
    pub fn ask(&self, script: &str) -> Running {
        let running = self.session(script);
        wait_until("a notification shows", || self.shown() == 1);
        running
    }

    /// The window is mapped a moment after dunst counts it.
    pub fn click(&self, button: u8) {
        wait_until("the click lands", || {
            self.run(&format!("xdotool mousemove 40 20 click {button}")).ok();
            self.shown() == 0
        });
    }

    pub fn choose(&self, label: &str) {
        self.scene.write("../choice", label);
        self.run("dunstctl context").ok();
    }

    /// The notification that was closed last, as dunst was sent it.
    pub fn last(&self) -> Value {
        serde_json::from_str::<Value>(&self.run("dunstctl history").ok().stdout).unwrap()["data"][0][0].take()
    }
}
