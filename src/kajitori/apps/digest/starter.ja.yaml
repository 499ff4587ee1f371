# `kajitori digest` の設定です。パスはこのファイルからの相対パスです。秘密の値は ${NAME} の形で書いてください。
language: ja

# 関心のあること。ここに書いた語は、モデルに渡す記事の絞り込みにも使います。
interests:
  - AIエージェントと言語モデル
  - Pythonと開発ツール
  - セキュリティと脆弱性

# 選んだ記事は、このどれかに分類されます。
categories: [AI, 開発, セキュリティ, その他]
picks: 5

# RSS、Atom、JSON Feed、ウェブページ、ローカルのファイル、OPML、または hackernews。
# 個別に試すには: kajitori digest fetch URL
sources:
  - https://b.hatena.ne.jp/hotentry/it.rss
  - https://zenn.dev/feed
  - https://www.publickey1.jp/atom.xml
  - hackernews
  # - url: https://example.com/news
  #   name: お知らせ
  #   timezone: Asia/Shanghai   # タイムゾーンのない日付に使います

# 配信の時刻。それぞれの回は一度だけ配信されます。
times: ["06:30", "18:00"]
timezone: Asia/Tokyo

# 次のどれも設定しなければ、画面に表示するだけです。
recipients: []                  # メールの宛先
# sender: digest@example.com
# mail: smtp                    # smtp は KAJITORI_SMTP を、ses は AWS の認証情報を使います
# slack: webhook                # SLACK_WEBHOOK_URL を使います。"#news" などのチャンネルなら SLACK_BOT_TOKEN です
# file: digests/{id}.html       # .html、.md、.txt、.json

# archive: s3://bucket/prefix   # 既定では、このファイルの隣のフォルダに保存します
