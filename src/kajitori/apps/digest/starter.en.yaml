# Settings of `kajitori digest`. Paths are relative to this file. Write a secret as ${NAME}.
language: en

# What you care about. Their words also rank the articles before the model sees them.
interests:
  - AI agents and language models
  - Python and developer tools
  - Security vulnerabilities

# Every pick gets one of these.
categories: [AI, Programming, Security, Other]
picks: 5

# RSS, Atom, JSON Feed, a web page, a local file, an OPML file, or hackernews.
# Try one with: kajitori digest fetch URL
sources:
  - hackernews
  - https://simonwillison.net/atom/everything/
  - https://feeds.arstechnica.com/arstechnica/index
  # - url: https://example.com/news
  #   name: Example
  #   timezone: Europe/Lisbon   # for dates that name no zone

# Each time is a slot, and a slot is delivered once.
times: ["06:30", "18:00"]
timezone: Asia/Tokyo

# With none of the following, the digest is only printed.
recipients: []                  # mail addresses
# sender: digest@example.com
# mail: smtp                    # smtp reads KAJITORI_SMTP; ses uses your AWS credentials
# slack: webhook                # reads SLACK_WEBHOOK_URL; a channel such as "#news" reads SLACK_BOT_TOKEN
# file: digests/{id}.html       # .html, .md, .txt or .json

# archive: s3://bucket/prefix   # by default, a folder beside this file
