#!/bin/sh
sed -i s/Helo/Hello/ /app/greet
