// Markdown becomes tokens, and components draw those. No text of a reply is ever parsed as HTML.

import { Marked, type Token, type TokenizerExtension } from "marked";

function maths(name: string, level: "block" | "inline", pattern: RegExp, start?: RegExp): TokenizerExtension {
  return {
    name,
    level,
    start: (source) => (start ? start.exec(source)?.index : undefined),
    tokenizer(source) {
      const match = pattern.exec(source);
      return match
        ? {
            type: "maths",
            raw: match[0],
            text: match.slice(1).find(Boolean),
            isBlock: /^\s*(\$\$|\\\[)/.test(match[0]),
          }
        : undefined;
    },
  };
}

const marked = new Marked({
  breaks: true,
  extensions: [
    maths("display", "block", /^ {0,3}(?:\$\$([^]+?)\$\$|\\\[([^]+?)\\\]) *(?:\n|$)/),
    // Dollars count only when they hug their formula, so that two prices stay text.
    maths(
      "inline",
      "inline",
      /^(?:\$\$([^$]+)\$\$|\\\[([^]+?)\\\]|\\\((.+?)\\\)|\$([^\s$](?:[^$\n]*[^\s$])?)\$(?!\d))/,
      /\$|\\[([]/,
    ),
  ],
});

/** Lexes a text that grows. Blocks before the last two cannot change, and are neither lexed nor drawn again. */
export class GrowingText {
  #settled: Token[] = [];
  #source = "";

  tokens(given: string): Token[] {
    const text = given.replaceAll("\r", "");
    if (!text.startsWith(this.#source)) [this.#settled, this.#source] = [[], ""];
    const rest: Token[] = marked.lexer(text.slice(this.#source.length));
    while (rest.length > 3 && text.startsWith(rest[0].raw, this.#source.length)) {
      this.#source += rest[0].raw;
      this.#settled.push(rest.shift()!);
    }
    return [...this.#settled, ...rest];
  }
}

export const isWebAddress = (href: string) => /^(https?:\/\/|mailto:)/i.test(href);
