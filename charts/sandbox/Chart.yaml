apiVersion: v2
name: sandbox
description: A policy-enforcing executor for AI agents' tool calls, with one pod for each sandbox
type: application
version: 0.4.1
appVersion: "0.4.1"
kubeVersion: ">=1.30.0-0"
