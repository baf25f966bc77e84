site_name: lossbook
strict: true
hooks: [docs/bookbuild/hook.py, docs/bookbuild/search.py]
use_directory_urls: false # so that the site also works from file://
exclude_docs: |
  *.py
  __pycache__/
  /requirements.txt
  /benchmarks/
  /selfcheck/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  favicon: assets/icon.svg
  logo: assets/icon.svg
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      toggle: { icon: material/weather-night, name: 어두운 화면으로 }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      toggle: { icon: material/weather-sunny, name: 밝은 화면으로 }

extra:
  generator: false
extra_css:
  - assets/book.css
  - assets/figures.css
  - assets/model-figures.css
  - assets/token-figures.css
  - assets/search.css
  - assets/touch.css
  - assets/print.css
extra_javascript:
  - assets/bit-width.js
  - assets/book.js
  - assets/print.js
  - assets/query.js
  - assets/results.js
  - assets/search.js
  - assets/window.js

markdown_extensions:
  - admonition
  - attr_list
  - def_list
  - footnotes
  - md_in_html
  - tables
  - toc: { permalink: true, permalink_title: "", toc_depth: 3 }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - markdown-exec: { languages: [python], ansi: "off" }
  - i18n:
      docs_structure: folder
      languages:
        - locale: ko
          name: 한국어
          default: true
          site_description: 언어 모델의 손실과 퍼플렉시티를 코드로 따라가는 책
        - locale: ja
          name: 日本語
          site_description: 言語モデルの損失とパープレキシティをコードでたどる本
          nav_translations:
            1부 · 손실 계산하기: 第 1 部 損失を計算する
            2부 · 나만의 모델: 第 2 部 自分のモデルを作る
            3부 · 실제 모델 재기: 第 3 部 実際のモデルを測る
            pplmeter 사용 설명서: pplmeter マニュアル
            찾아보기: 資料
          theme:
            palette:
              - toggle: { name: ダークモードにする }
              - toggle: { name: ライトモードにする }

# Keep this last: the tests truncate the file here to build other books.
nav:
  - index.md
  - 1부 · 손실 계산하기:
      - 01-logits.md
      - 02-loss.md
      - 03-shift.md
      - 04-padding.md
      - 05-bits.md
      - 06-report.md
      - 07-window.md
      - 08-self-check.md
  - 2부 · 나만의 모델:
      - 09-training.md
      - 10-compression.md
      - 11-quantising.md
      - 12-damage.md
      - 13-intervals.md
      - 14-deciding.md
  - 3부 · 실제 모델 재기:
      - 15-scorer.md
      - 16-guide-loop.md
      - 17-tokens.md
      - 18-protocols.md
      - 19-quantised-models.md
      - 20-memory.md
      - 21-speed.md
  - pplmeter 사용 설명서:
      - manual-start.md
      - manual-models.md
      - manual-llama-cpp.md
      - manual-data.md
      - manual-chats.md
      - manual-decide.md
      - manual-report.md
      - manual-python.md
  - 찾아보기:
      - reference.md
      - glossary.md
      - reading.md
      - definitions.md
      - contributing.md
