import hljs from "highlight.js/lib/common";

/** HTML in which all of `code` is escaped, or nothing for a language that is not known. */
export function highlight(code: string, language: string): string {
  return hljs.getLanguage(language) ? hljs.highlight(code, { language, ignoreIllegals: true }).value : "";
}
