apiVersion: v2
name: attune
description: An Attune coordinator, or one site
version: 0.2.0
appVersion: 0.2.0
