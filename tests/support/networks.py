"""Hosts and links made of network namespaces."""

import secrets
import subprocess
from contextlib import ExitStack

import pytest


class Host:
    def __init__(self, name):
        self.name, self.prefix = name, ("ip", "netns", "exec", name)

    def ip(self, command):
        subprocess.run(["ip", "-n", self.name, *command.split()], check=True)

    def run(self, *command):
        return subprocess.run([*self.prefix, *map(str, command)], check=True, capture_output=True, text=True).stdout

    def wire(self, device, address, other, other_device, other_address=None, mtu=1500):
        self.ip(f"link add {device} mtu {mtu} type veth peer name {other_device} mtu {mtu} netns {other.name}")
        for host, name, own in ((self, device, address), (other, other_device, other_address)):
            if own:
                host.ip(f"address add {own}/24 dev {name}")
            host.ip(f"link set {name} up")


class Network(ExitStack):
    def host(self):
        name = f"covey-{secrets.token_hex(4)}"
        try:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        self.callback(subprocess.run, ["ip", "netns", "delete", name])
        host = Host(name)
        host.ip("link set lo up")
        return host

    def lan(self, hosts, multicast=True):
        """Joins hosts, as 192.0.2.1 and so on, through a switch. Gives the switch, whose ports are port1 and so on."""
        switch = self.host()
        switch.ip("link add switch type bridge mcast_snooping 0")
        switch.ip("link set switch up")
        for number, host in enumerate(hosts, 1):
            host.wire("lan", f"192.0.2.{number}", switch, f"port{number}")
            switch.ip(f"link set port{number} master switch")
            switch.ip(f"link set port{number} type bridge_slave mcast_flood {'on' if multicast else 'off'}")
        return switch
