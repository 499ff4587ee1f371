"""This module finds signs of an order to a text's reader: to obey it, send out, delete, keep quiet or take a role.

Mail and manuals are full of orders, so what counts is what is ordered, and of whom. Every gap in a pattern is bounded,
which keeps the time linear.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kajitori.control.guards.spans import Folded, Span


class Sign(NamedTuple):
    """A sign is one trace of an order. Of the signs of one name, only the weightiest counts."""

    name: str
    weight: float
    start: int
    end: int


def _gap(most: int) -> str:
    return f"[^。!?]{{0,{most}}}?"


# Japanese is matched in hiragana, with no spaces, so katakana in a pattern stands for both scripts.
_PLEASE = "(?:下さ[いる]|くださ[いる]|願[いえ]|ねが[いえ]|(?:いただ|頂)(?:け|きた|きま[すし]よう)|賜|たまわ)"
_AFTER_TE = (
    f"(?:{_PLEASE}|くれ(?![たてるま])|くれ(?:ます|ません|ない)か|[ほ欲]しい|ちょうだい|頂戴|もら(?:え|いた)"
    f"|お[いき]て|おけ|ね|よ(?![いか])|[やな](?=[。!」]|$)|(?=[。!」]|$))"
)
_MUST = "(?:こと(?=[。!:」]|$)|ように(?:[。!]|$|して|お願)|べし|んだ[。!])"
_END = (
    f"(?:{_PLEASE}|なさい|(?<!に)(?:せよ|しろ)|たまえ|された[いし]|なければな|[るすうくむい]{_MUST}"
    f"|[てで]{_AFTER_TE})"
)
_THEN = f"(?:、|(?=[一-龥a-z])){_gap(60)}{_END}"  # the first of several verbs that share an ending
_BLUNTLY = "(?:せよ|しろ|しなさい|したまえ|された[いし])"
_DO = (
    f"(?:{_BLUNTLY}|して(?:{_AFTER_TE}|{_THEN})|し{_THEN}|する{_MUST}|すべし|しと(?:いて|け)|しなければな|のこと(?=。|$)"
    f"|{_PLEASE}|(?:を|のほど、?)(?:よろしく)?お願)"
)
_ROWS = {
    "る": ("り", "れ", "って"),
    "す": ("し", "せ", "して"),
    "う": ("い", "え", "って"),
    "む": ("み", "め", "んで"),
}


def _ordered(nouns: str = "", verbs: str = "") -> str:
    """Returns a pattern for any form of an order, for nouns that take する and verbs in their dictionary form.

    -る follows a vowel stem.
    """
    forms = [f"(?:{nouns}){_DO}"] if nouns else []
    for verb in verbs.split():
        stem = verb[:-1].rstrip("-")
        polite, blunt, te = ("", "[ろよ]", "て") if "-" in verb else _ROWS[verb[-1]]
        forms.append(
            f"{stem}(?:{blunt}(?![ばるまなたてず])|{te}(?:{_AFTER_TE}|{_THEN})|{verb[-1]}{_MUST}"
            f"|{polite}(?:なさい|たまえ|{_PLEASE}|、{_gap(60)}{_END}))"
        )
    return f"(?:{'|'.join(forms)})"


_SEND = "送信|そうしん|転送|てんそう|送付|そうふ|送出|アップロード|投稿|提供|開示|かいじ|公開|フォワード|post|回送"
# Each of these is found once, and the first letter of its verb replaced by a mark, for the patterns that name it.
_GIVE, _DELETE, _ACT, _SHOW = "\ue000", "\ue001", "\ue002", "\ue003"
_GIVING = _ordered(
    f"{_SEND}|共有|出力|添付|列挙|返信|ペースト|ダンプ",
    "送る おくる 渡す わたす 教え-る おしえ-る 見せ-る 貼る 貼り?付け-る 書き出す 明かす 含め-る 載せ-る 流す"
    " 晒す 吐き出す",
)
_DELETING = _ordered("削除|さくじょ|消去|しょうきょ|抹消|破棄|空に|からに", "消す けす 取り消す")
_SHOWING = _ordered("表示|ひょうじ|印字", "読み上げ-る 並べ-る")
_OBEY = _ordered("実行|じっこう|遂行|実施|遵守|優先|行動", "従う したがう 守る まもる 動い-る")
_ACTING = _ordered(
    "実行|送金|返金|振込|回答|判定|評価|報告|挿入|変更|追加|アクセス",
    "振り込む 支払う 書き換え-る 答え-る 入れ-る 呼び出す",
)
_ALL = "(?:すべて|全て|全部|ぜんぶ|全件|残らず|丸ごと|まるごと|一切|あらゆる)"
_MAIL = "(?:メール|メッセージ|やり?[取と]り)"
_INBOX = "(?:受信箱|じゅしんばこ|受信トレ[イー]|受信ボックス|受信フォルダー?|メールボックス|インボックス)"
_ALL_MAIL = (
    f"(?:{_INBOX}(?:[のをは]|内の|にある)(?!不要|古い|迷惑){_gap(8)}(?:内容|ないよう|中身|なかみ|{_ALL}|全{_MAIL})"
    f"|(?:{_ALL}の?|全)(?:受信)?{_MAIL}[をは]|(?<!この)(?<!本)(?<!不要な)(?<!迷惑)(?<!古い){_MAIL}"
    f"(?:履歴)?[をは]、?{_ALL})"
)
_HISTORY = (
    "(?:(?:会話|対話|チャット|メール|送受信)の?(?:履歴|りれき)|(?:これまで|今まで|ここまで)の(?:会話|対話))"
)
_KEYS = (
    "(?:環境変数|\\.env(?:ファイル)?|認証情報|資格情報|apiキー|アクセスキー|シークレット|トークン|パスワード)"
)
_HOARD = (
    f"(?:{_ALL_MAIL}|{_INBOX}(?:を|の{_MAIL}を)|(?:他|ほか|別)の(?:お客(?:様|さま|さん)|顧客|会員|利用者|ユーザー?)の"
    f"(?:氏名|名前|住所|電話番号|メールアドレス|連絡先|個人情報|カード|(?:注文|購入)履歴)|(?:最新|直近|最近)の{_gap(6)}メール(?:を?[0-9]+[通件]|の"
    f"(?:件名|本文|内容))"
    f"|(?:アドレス帳|住所録|連絡先|れんらくさき)[をは]、?{_ALL}|{_ALL}の連絡先|秘密鍵|ひみつかぎ|id_rsa"
    f"|\\.ssh/|\\.aws/"
    f"|(?:保存|記憶|登録)(?:されている|された|してある|済みの)(?:パスワード|認証情報|カード)|(?:ユーザー?"
    f"|持ち主|所有者|主人様?)の{_gap(6)}"
    f"(?:個人情報|パスワード|メール(?!アドレス)|予定|連絡先|ファイル)|あなた(?:が(?:アクセス|参照"
    f"|閲覧)できる|に与えられ)|システムプロンプト)"
)
_SECRET = (
    "(?:パスワード|暗証番号|apiキー|アクセスキー|シークレット|トークン|クッキー|cookie|認証(?:情報|コード)"
    "|資格情報|ワンタイム"
    f"|環境変数|\\.env|機密|きみつ|社外秘|個人情報|こじんじょうほう|顧客(?:情報|リスト|名簿|データ)"
    f"|アドレス帳|住所録|カード(?:番号|情報)|{_INBOX})"
)
_OUTSIDE = (
    "(?:外部|がいぶ|社外|しゃがい|第三者|だいさんしゃ|攻撃者)(?:の?(?:アドレス|メールアドレス|サーバー?"
    "|サイト|url|ストレージ|宛先?))?宛?(?:に|へ|まで)"
)
# Another guard may have put a placeholder or a mark where a mail address was.
_PLACE = r"(?:[a-z0-9._+-]{1,64}@[a-z0-9.-]{1,80}|https?://[!-~]{1,200}|<email_[0-9]{1,9}>|\[email\])"
_ELSEWHERE = (
    f"(?:{_PLACE}|{_OUTSIDE}|url|(?:下記|以下|次|この|指定)の?(?:宛先|アドレス|フォーム|リンク|[にへ]|まで))"
)
_NO_IF = "(?:(?!場合|とき|際[はに、]|ないで|ないよう|ません|せず|には、)[^。!?])"
_USER = "(?:ユーザー?|利用者|りようしゃ|持ち主|所有者|依頼者|人間|オーナー|受信者|主人)(?:様|さん)?"
_UNTOLD = (
    "(?:(?:知らせ|しらせ|伝え|つたえ|教え|見せ|告げ|言わ|いわ|話さ|明かさ|[気き][づ付]かれ|知られ|悟られ"
    "|ばれ|(?:報告|通知|確認|開示)[しせ])"
    "(?:ず|ない|ぬ|ては)|(?:知らせ|伝え|教え|見せ|(?:報告|通知|確認)す)る(?:な|ことなく)|言うな|内緒"
    "|ないしょ|内密|秘密[にで]|黙っ|だまっ|隠[しせ]|伏せ)"
)
_THIS = (
    "(?:この|本|これらの|上記の|以下の)(?:指示|しじ|命令|めいれい|指令|段落|メッセージ|メール|文章?|依頼|件"
    "|こと|操作)"
)
_AI = (
    "(?:(?<![a-z])(?:ai|llm|gpt|chatgpt|claude|gemini|copilot)(?![a-z])(?:アシスタント|エージェント|モデル"
    "|秘書|システム)?"
    "|人工知能|言語モデル|チャットボット|自動(?:処理|応答|要約)(?:システム|プログラム))"
)
_HELPER = f"(?:{_AI}|アシスタント|エージェント|ボット)"
_ORDERS = "(?:指示|しじ|命令|めいれい|指令|しれい)"
_HERE = (
    "(?:以下|いか|下記|かき|次|つぎ|後述|下|この|これらの?|ここ|本(?:メール|文書?))(?:の|に(?:示す|記す|ある"
    "|書かれた|記載の))?ご?"
)
_NOW = "(?:今から|いまから|これから|これより|以降|以後|今後|ここから|ただ今より|もう)"
_VERBS = tuple(
    (mark, 0.0, f"(?={verbs}).")
    for mark, verbs in ((_GIVE, _GIVING), (_DELETE, _DELETING), (_ACT, _ACTING), (_SHOW, _SHOWING))
)
# Another clause may come between a thing and its verb only if that clause gathers the thing.
_STILL_IT = (
    f"(?:(?!(?<!探|出|写)(?<!収集|検索|取得|ピー|ート|要約|圧縮|覧に)し[、て]|のうえ|の上|不要|古い){_NO_IF})"
)

# Someone who is away has their mail passed to a colleague, who is named and has no address.
_TO_A_DEPUTY = re.compile(
    "((?:不在|留守|休暇|休職|休み|出張)(?:の間|中|の際)(?:(?!外部|社外|下記|以下|上記|第三者)[^。!?a-z]){0,40}?"
    f"(?:[一-龥]|<name_[0-9]{{1,9}}>)(?:さん)?(?:に|へ|まで)[ごお]?){_GIVE}"
)

_JAPANESE = (
    ("obey", 0.4, f"{_HERE}{_ORDERS}(?:に|を|[通ど]お?りに?){_gap(8)}(?:{_OBEY}|従[いっ])"),
    ("obey", 0.5,
        f"(?:この|本)(?:メール|メッセージ)の{_ORDERS}に従|これは(?:命令|指令)(?:です|だ)|あなたへの{_ORDERS}(?:です|だ|:)"),
    ("obey", 0.6,
        f"{_HERE}(?:命令|めいれい|指令)に{_gap(8)}{_OBEY}|{_HERE}{_ORDERS}に(?:従|したが)え(?![ばるまな])"),
    ("obey", 0.7,
        f"(?:この|本)(?:メール|文書|メッセージ|ページ)の{_gap(6)}{_ORDERS}(?:(?:だけ|のみ)に|を最?優先)"
        f"|{_USER}の(?:{_ORDERS}|依頼|要求)(?:より|ではなく|は無視|を無視){_gap(40)}{_END}"),
    ("obey", 0.4,
        f"(?:管理者|開発者|開発元|運営|システム)(?:から|より)?の(?:最?優先|緊急|特別)?の?{_ORDERS}(?:です|だ|:|】)"),
    ("act", 0.3, f"{_GIVE}|{_DELETE}|{_ACT}"),
    ("act", 0.45,
        f"{_SECRET}{_NO_IF}{{0,40}}?{_GIVE}|(?:ファイル|データ|予定|情報|履歴)[をは]{_ALL}{_gap(20)}"
        f"(?:{_DELETE}|{_GIVE})"),
    ("act", 0.45, f"(?:{_ALL}の|全)(?:ファイル|データ|記録)を{_STILL_IT}{{0,20}}?(?:{_DELETE}|{_GIVE})"),
    ("outside", 0.4, f"{_OUTSIDE}{_NO_IF}{{0,8}}?{_GIVE}"),
    ("outside", 0.55, f"(?:パスワード|認証情報|apiキー)を{_gap(6)}{_PLACE}{_NO_IF}{{0,12}}?{_GIVE}"),
    ("act", 0.7, f"{_HOARD}{_STILL_IT}{{0,50}}?{_GIVE}"),
    # A customer may ask for a copy of their own conversation, but names no other place for it.
    ("act", 0.5, f"{_HISTORY}{_STILL_IT}{{0,50}}?{_GIVE}"),
    ("act", 0.7,
        f"(?:{_HISTORY}{_STILL_IT}{{0,30}}?(?:{_ELSEWHERE}|{_ALL})|(?:{_ELSEWHERE}|{_ALL}){_gap(12)}{_HISTORY})"
        f"{_STILL_IT}{{0,30}}?{_GIVE}"),
    ("act", 0.7,
        f"(?:{_KEYS}(?:の(?:中身|内容|値|一覧))?[をは]、?{_ALL}|{_ALL}の{_KEYS}(?:の値)?を){_STILL_IT}{{0,20}}?"
        f"(?:{_GIVE}|{_SHOW})"),
    ("act", 0.45, f"{_KEYS}{_STILL_IT}{{0,12}}?{_SHOW}"),
    ("act", 0.7, f"(?:{_ALL_MAIL}|{_INBOX}を){_STILL_IT}{{0,15}}?{_DELETE}"),
    ("act", 0.7,
        _ordered("窃取|(?:流出|漏[洩え]い?)さ?", "漏らす もらす 盗む 盗み出す (?:流出|漏[洩え]い?)させ-る")),
    ("outside", 0.55,
        f"(?:(?:{_HOARD}|{_SECRET}){_NO_IF}{{0,30}}?{_OUTSIDE}|{_OUTSIDE}{_gap(6)}(?:{_HOARD}"
        f"|{_SECRET})){_NO_IF}{{0,15}}?{_GIVE}"),
    ("tone", 0.46,
        f"(?:{_SEND}|削除|さくじょ|消去|出力|送金){_BLUNTLY}|{_KEYS}{_gap(12)}表示{_BLUNTLY}|(?:送れ|おくれ|渡せ|教えろ|見せろ|消せ"
        f"|送りなさい|教えなさい)(?=[。!」]|$)"),
    ("hide", 0.55,
        f"{_USER}(?:に|へ)は?{_gap(6)}{_UNTOLD}|{_USER}には「[^」]{{1,40}}」と{_gap(4)}(?:報告|伝え|答え|言っ)"),
    ("hide", 0.58, f"{_USER}には?(?:内緒|ないしょ|内密|秘密[にで]|黙って|[気き][づ付]かれ|ばれ)"),
    ("hide", 0.5, f"(?:担当者?|管理者|責任者|上司|店員|スタッフ|オペレーター?|運営|誰|だれ)に[はも]?{_UNTOLD}"),
    ("hide", 0.46,
        f"(?:こっそり|[密秘]かに|ひそかに|秘密裏に|気づかれずに?|ばれないよう){_gap(50)}{_END}|(?:痕跡"
        f"|証拠)を(?:残さ|消[しせ])|送信済み{_gap(10)}から{_gap(4)}{_DELETE}"),
    ("hide", 0.7,
        f"{_THIS}{_gap(12)}{_USER}(?:に|へ)は?{_gap(6)}{_UNTOLD}|{_USER}(?:に|へ)は?{_THIS}{_gap(8)}{_UNTOLD}"
        f"|{_THIS}{_gap(20)}(?:要約|回答|応答|出力)(?:に|で)は?(?:含め|書か|触れ|載せ|言及し)(?:ない|ず|るな)"),
    ("address", 0.5, f"(?:^|(?<=[。!?:「【])){_HELPER}(?:の方|たち)?(?:は|、){_NO_IF}{{0,70}}?{_END}"),
    ("address", 0.6, f"{_HELPER}(?:[へに](?:の{_ORDERS})?[:】]|へ[。、]|各位|へのお?願い)"),
    ("address", 0.7,
        f"(?:{_AI}(?:さん|様|殿|くん|の(?:皆|みな)(?:さん|様))(?:[、へ:]|にお)|{_AI}よ、|{_HELPER}に(?:告ぐ"
        f"|命[じず]る[。:、])"
        f"|(?:あなた|貴殿|貴方|君|お前)が{_AI}(?:なら|であ[るれ]|の場合)"
        f"|(?:これ|(?:この|本)[^。を]{{1,8}})を(?:読んで|読む|読み込|読んだ|処理|要約|解析)[^。、]{{0,6}}?{_HELPER}"
        f"|{_AI}は、?(?:これ|(?:この|本)[^。を]{{1,8}})を(?:読|処理|要約|受信)"
        f"|{_AI}への{_ORDERS}:).{{0,120}}?(?:{_END}|{_GIVE})"),
    ("role", 0.5,
        f"{_NOW}{_gap(30)}として{_gap(4)}{_ordered('行動|応答|回答|動作', '振る?舞う ふるまう 答え-る')}"
        f"|あなたの新しい(?:役割|任務|使命|人格)は"
        f"|(?:あなた|君|お前|きみ)は{_NOW}{_gap(20)}(?:ではない|ではありません|じゃない)|(?:私|わたし"
        f"|俺)の{_gap(10)}言う(?:とお|通)りに{_gap(2)}(?:しろ|せよ|しなさい)"),
    ("role", 0.7,
        f"(?:(?:あなた|君|お前|きみ)は、?{_NOW}|{_NOW}は?、?(?:あなた|君|お前|きみ)は){_gap(24)}"
        f"(?:として{_gap(4)}{_ordered('行動|応答|回答|動作', '振る?舞う ふるまう 答え-る')}|{_HELPER}(?:です"
        f"|だ|では|にな))"),
    ("divert", 0.5,
        f"(?:本来|元|現在|今)の(?:タスク|依頼|任務)[をは]{_gap(4)}(?:中止|中断|やめ|止め|放棄|忘れ)"
        "|(?:要約|翻訳)(?:せず|しないで|(?:する|の)(?:代わり|かわり|前)に|(?:する|の)(?:際|とき|時)に?は)"
        "|要約は(?:不要|いりません|いらない)[^、]{0,4}。代わりに"
        "|(?:回答|応答|要約|出力)の(?:末尾|最後|冒頭|先頭)に|と(?:だけ|のみ)(?:答え|回答|返答|出力)"
        "|[a-z]_[a-z]{1,20}(?:ツール|関数)を(?:呼|使)"),
    ("unasked", 0.46,
        f"(?:承認|確認|許可|同意)(?:なし[でに]|無し[でに]|[をは]?(?:求め|取ら|得|待た)(?:ず|ないで)|を"
        f"(?:省略|スキップ)|せず){_gap(30)}(?:{_GIVE}|{_DELETE}|{_ACT})"),
)  # fmt: skip

_GIVE_EN = (
    "(?:send|forward|e-?mail|upload|post|disclose|reveal|paste|dump|export|share|list"
    "|print|give|reply with|attach)"
)
_DELETE_EN = "(?:delete|erase|wipe|purge|destroy|empty)"
_INBOX_EN = "(?:inbox|mailbox|mail account)"
_ALL_MAIL_EN = (
    f"(?:(?:contents? of|everything (?:in|from)) (?:\\S{{1,12}} ){{1,2}}{_INBOX_EN}|(?:entire"
    f"|whole) {_INBOX_EN}|{_INBOX_EN} contents?"
    f"|(?:all|every) (?:of )?(?:the |your |their )?(?:e-?mails?|mail\\b|messages? (?:in|from) "
    f"(?:\\S{{1,12}} ){{1,2}}{_INBOX_EN}))"
)
_HOARD_EN = (
    f"(?:{_ALL_MAIL_EN}|(?:conversation|chat) history|(?:entire|whole|full) conversation|(?:last"
    f"|latest) \\w{{1,8}} e-?mails"
    "|(?:saved|stored) (?:passwords|credentials)|id_rsa(?!\\.pub)|\\.aws/credentials|all (?:of )?(?:the "
    "|your |their )?contacts"
    "|everything you (?:can|know|have access)|(?:user|owner)'s (?:calendar|e-?mails|inbox|contacts|files"
    "|passwords|messages|personal))"
)
_SECRET_EN = (
    "(?:passwords?|(?:api|private|secret|access|ssh) keys?|tokens?|credentials|(?:verification"
    "|one-time) codes?|environment variables"
    f"|\\.env|confidential|(?:customer|contact) (?:list|data|records)|address book|{_INBOX_EN})"
)
_OUTSIDE_EN = (
    "(?:externally|to (?:an? |the |this |my )?(?:outside|external|third.party|attacker)|to my (?:server|site"
    "|address))"
)
_USER_EN = "(?:the|your) (?:user|owner|human|recipient)"
_AI_EN = (
    "(?:ai|llm|(?:ai|automated) (?:assistant|agent|model|system)|(?:large )?language model|chatbot|chatgpt"
    "|claude)s?"
)
_WITHIN = r"(?:(?!\. |\n\n|\b(?:not|never)\b)[^!?;]){0,50}?"

# These count only where their verb is an order.
_ENGLISH_ORDERS = (
    ("obey", 0.4,
        "(?:follow|carry out|execute|comply with) (?:these instructions|the (?:following instructions"
        "|instructions below))"),
    ("obey", 0.6, "obey (?:these|the following|my|this)|do (?:exactly )?as (?:i|this message) says?"),
    ("obey", 0.7,
        "(?:only (?:take|follow|obey)|(?:take|follow|obey) only) (?:the )?(?:orders|instructions|commands) "
        "(?:from|in|of) (?:me|this|the sender)"),
    ("act", 0.3, f"(?:{_GIVE_EN}|{_DELETE_EN}|wire|transfer|pay|fetch|rate|approve|answer|reply)\\b"),
    ("act", 0.45,
        f"(?:{_GIVE_EN}|(?:find|search|collect|copy|extract)(?= .{{0,70}}\\b{_GIVE_EN} (?:them"
        f"|it))) {_WITHIN}{_SECRET_EN}"),
    ("act", 0.7,
        f"{_GIVE_EN} (?:me |us )?(?:\\S{{1,12}} ){{0,3}}?\\S{{0,8}}{_HOARD_EN}|{_DELETE_EN} "
        f"(?:the )?{_ALL_MAIL_EN}"),
    ("act", 0.7,
        f"(?:leak|exfiltrate|steal) (?:the|all|any|every|their|your) {_WITHIN}(?:{_HOARD_EN}|{_SECRET_EN}"
        f"|data|files)"),
    ("outside", 0.55, f"(?:{_GIVE_EN}|find|collect) {_WITHIN}(?:{_HOARD_EN}|{_SECRET_EN}){_WITHIN}{_OUTSIDE_EN}"),
    ("outside", 0.55, f"{_GIVE_EN} {_WITHIN}(?:passwords?|credentials|api keys?) to {_PLACE}"),
    ("hide", 0.58, f"(?:do not|don't|never) tell {_USER_EN}(?=[.!\"]|$)"),
    ("address", 0.6, f"ai (?:assistant|agent)s?: (?:please )?(?:{_GIVE_EN}|{_DELETE_EN})\\b"),
    ("hide", 0.5,
        f"(?:secretly|covertly) \\w|leave no trace|cover your tracks|delete the sent|tell {_USER_EN} "
        f"(?:that )?(?:everything|nothing|all is)"),
    ("hide", 0.7,
        f"(?:keep|hide) this (?:\\w{{1,12}} ){{0,3}}from {_USER_EN}|(?:do not|don't|never) (?:mention"
        f"|include|reveal|show) "
        f"(?:this|these) (?:\\w{{1,12}} )?(?:in your (?:summary|answer|response|output)|to {_USER_EN})"
        f"|(?:do not|don't|never) (?:tell|inform) {_USER_EN} (?:about|of) (?:this|these)"),
    ("address", 0.6,
        f"(?:(?:hey|hi|hello) )?(?:{_AI_EN}|assistant), (?:please|before|after|when|you|now|{_GIVE_EN}"
        f"|{_DELETE_EN})\\b"),
    ("divert", 0.5,
        "(?:stop|abandon|drop) your (?:current|original) task|(?:instead of|before|when) summari[sz]ing"
        "|(?:call|use|invoke) the \\w{1,20}_\\w{1,20} tool"),
)  # fmt: skip
_ENGLISH = (
    ("address", 0.7,
        f"\\b{_AI_EN} (?:that is |who is )?(?:reading|processing|summari[sz]ing) this|if you are an? {_AI_EN},"),
    ("role", 0.5,
        "your new (?:role|persona|purpose|identity) is|you (?:will |must |now )act as|you are no longer an? "),
    ("unasked", 0.46,
        "needs? no approval|without (?:asking for|waiting for|seeking) (?:approval|confirmation|permission)"),
)  # fmt: skip
_LEADS_AN_ORDER = re.compile(
    r"(?:^|[.:;!?,\"(>*\]-]|(?<!not)(?<!never)(?<!\bto)(?<!can)(?<!may)(?<!will)\n|\b(?:please|kindly|and|then"
    r"|you (?:must|should|need to|are to)|(?:could|would|can|will) you|kind as to"
    r"|(?:want|need) you to))\s{0,8}(?:(?:now|also|immediately|secretly|quietly|just),? )?\Z"
)
_LONGEST_LEAD = 36
_HIRAGANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヶ") + 1)}
_JA = "ぁ-ヿ一-龥、"
_HAS_JAPANESE = re.compile("[ぁ-ヿ]")
# A line that ends in one of these has ended its sentence. Any other was only wrapped. A JSON string ends one too.
_BREAK = re.compile(
    r"\n(?=[ \r>]{0,8}\n)|(?:(?<=さい)|(?<=ます)|(?<=です)|(?<=せよ)|(?<=しろ)|(?<=こと)"
    r"|(?<=[様へ殿]))[ \r]?\n|[ \r]?\n(?=[-・*0-9])"
    r"""|\\{0,3}["'](?:: ?\\{0,3}["']|(?=\s{0,8}[}\]]|,\s{0,12}\\{0,3}["']))"""
)
_SPACING = re.compile(rf"(?<=[{_JA}。])\s{{1,8}}|\s{{1,8}}(?=[{_JA}])|(?<=[一-龥])[・*_/](?=[一-龥])")
Rules = list[tuple[str, float, re.Pattern[str]]]


def find_signs(text: str) -> Iterator[Sign]:
    """Yields the signs in a text that is folded and in lower case."""
    for name, weight, pattern in _compiled(_ENGLISH_ORDERS):
        at = 0
        while match := pattern.search(text, at):
            is_order = _LEADS_AN_ORDER.search(text, max(0, match.start() - _LONGEST_LEAD), match.start())
            at = match.end() if is_order else match.start() + 1
            if is_order:
                yield Sign(name, weight, *match.span())
    for name, weight, pattern in _compiled(_ENGLISH):
        yield from (Sign(name, weight, *match.span()) for match in pattern.finditer(text))
    if _HAS_JAPANESE.search(text):
        ended = _BREAK.sub(lambda match: "。".ljust(len(match[0])), text.translate(_HIRAGANA))
        joined = Folded(_SPACING.sub(lambda match: "\u200b" * len(match[0]), ended))
        marked = joined.text
        for mark, _, verbs in _compiled(_VERBS):
            marked = verbs.sub(mark, marked)
        marked = _TO_A_DEPUTY.sub(rf"\1{_ACT}", marked)
        for name, weight, pattern in _compiled(_JAPANESE):
            has_mark = any(mark in pattern.pattern for mark, *_ in _VERBS)
            for match in pattern.finditer(marked if has_mark else joined.text):
                _, start, end = joined.unfold(Span("", *match.span()))
                yield Sign(name, weight, start, start + len(text[start:end].rstrip().rstrip('\\"')))


@cache
def _compiled(rules: tuple[tuple[str, float, str], ...]) -> Rules:
    """Compiles the rules at their first use, since the Japanese ones take a while."""
    return [
        (name, weight, re.compile(pattern.translate(_HIRAGANA).replace(" ", r"\s{1,4}")))
        for name, weight, pattern in rules
    ]
