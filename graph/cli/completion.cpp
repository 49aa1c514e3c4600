#include "graph/cli/completion.hpp"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "base/shell.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/shipped_graphs.hpp"
#include "graph/file/key_table.hpp"

namespace dynamo::cli {
namespace {

constexpr auto bash_frame = R"sh(# Made by 'dynamo-run completion bash'.
_dynamo_run() {
  local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} command='' each flags paths values words
  for each in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    case $each in @COMMANDS@) command=${command:-$each} ;; esac
  done
  case $command in
@CASES@  esac
  # Bash makes three words of in=text.
  if [[ $word == = ]]; then
    word='' previous+='='
  elif [[ $previous == = ]]; then
    previous=${COMP_WORDS[COMP_CWORD - 2]}=
  fi
  COMPREPLY=()
  if [[ $previous == in= ]]; then
    words='@INPUTS@'
  elif [[ $previous == out= ]]; then
    words='@ENGINES@'
  elif [[ $previous == : || $word == : || " $paths " == *" ${previous%=} "* ]]; then
    return
  elif [[ " $values " == *" ${previous%=} "* ]]; then
    compopt +o default 2>/dev/null
    return
  elif [[ $word == -* ]]; then
    words=$flags
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
  [[ ${COMPREPLY[*]} != *[=:] ]] || compopt -o nospace 2>/dev/null
}
complete -o default -F _dynamo_run dynamo-run
)sh";

constexpr auto zsh_frame = R"sh(#compdef dynamo-run
# Made by 'dynamo-run completion zsh'.
_dynamo_run_operand() {
  if compset -P 'in=batch:'; then
    _files
  elif compset -P 'in='; then
    _dynamo_run_words @INPUTS@
  elif compset -P 'out='; then
    _dynamo_run_words @ENGINES@
  else
    _dynamo_run_words $operands
    _files
    (( compstate[nmatches] > 0 ))
  fi
}

_dynamo_run_words() {
  compadd -S '' -Q -- ${(M)@:#*[=:]}
  compadd -- ${@:#*[=:]}
  (( compstate[nmatches] > 0 ))
}

_dynamo_run() {
  local -a flags operands
  case ${${(M)words[2,CURRENT-1]:#(@COMMANDS@)}[1]} in
@CASES@  esac
  _arguments : $flags '*: :_dynamo_run_operand'
}

if [[ $funcstack[1] == _dynamo-run ]]; then
  _dynamo_run "$@"
else
  compdef _dynamo_run dynamo-run
fi
)sh";

std::vector<std::string> completed_inputs() {
  std::vector<std::string> inputs;
  for (const auto form : input_forms())
    inputs.push_back(absl::StrReplaceAll(std::string{form}, {{"FILE", ""}}));
  return inputs;
}

std::vector<std::string> completed_engines() {
  const auto row = std::ranges::find_if(
      graph_file::key_table(), [](const auto& each) { return each.name == "engine" && each.suits(pb::DECODE); });
  return {row->read.form().words.begin(), row->read.form().words.end()};
}

bool completes_as_path(const tool::flag& flag) {
  return graph_file::is_among(flag.value, {"FILE", "DIR", "MODEL"});
}

/// The program's own comes first. Each one's `words` are all that its operands may be, but for files.
std::vector<tool> completed_commands() {
  auto commands = outline_commands();
  const auto graphs = shipped_graph_names();
  commands.front().words = {"in=", "out="};
  for (auto& command : commands) {
    if (command.takes_graph)
      command.words.insert(command.words.end(), graphs.begin(), graphs.end());
  }
  return commands;
}

std::string command_names(const std::vector<tool>& commands, const char* separator) {
  return absl::StrJoin(commands.begin() + 1, commands.end(), separator,
                       [](std::string* out, const tool& command) { *out += command.name; });
}

/// Bash expands each word of `compgen -W` once more, so the name of a graph is quoted for that too.
std::string operand_words(const tool& command, const std::vector<tool>& commands) {
  auto words =
      absl::StrJoin(command.words, " ", [](std::string* out, const std::string& word) { *out += shell_word(word); });
  return command.name.empty() ? words + " " + command_names(commands, " ") : words;
}

std::string fill_frame(const char* frame, const std::vector<tool>& commands, const std::string& cases) {
  return absl::StrReplaceAll(frame, {{"@COMMANDS@", command_names(commands, "|")},
                                     {"@CASES@", cases},
                                     {"@INPUTS@", absl::StrJoin(completed_inputs(), " ")},
                                     {"@ENGINES@", absl::StrJoin(completed_engines(), " ")}});
}

std::string bash_completion(const std::vector<tool>& commands) {
  std::string cases;
  for (const auto& command : commands) {
    std::string flags;
    std::string paths;
    std::string values;
    for (const auto& flag : command.flags) {
      flags += " " + flag.name;
      if (!flag.value.empty())
        (completes_as_path(flag) ? paths : values) += " " + flag.name;
    }
    cases += fmt::format("    '{}')\n      flags='{}'\n      paths='{}'\n      values='{}'\n      words={}\n      ;;\n",
                         command.name, flags, paths, values, shell_word(operand_words(command, commands)));
  }
  return fill_frame(bash_frame, commands, cases);
}

std::string zsh_completion(const std::vector<tool>& commands) {
  const auto escaped = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{"[", "\\["}, {"]", "\\]"}, {":", "\\:"}});
  };
  std::string cases;
  for (const auto& command : commands) {
    cases +=
        fmt::format("    '{}')\n      operands=({})\n      flags=(\n", command.name, operand_words(command, commands));
    for (const auto& flag : command.flags) {
      auto form = fmt::format("*{}{}[{}]", flag.name, flag.value.empty() ? "" : "=", escaped(flag.help));
      if (!flag.value.empty())
        form += fmt::format(":{}:{}", escaped(flag.value), completes_as_path(flag) ? "_files" : " ");
      cases += "        " + shell_word(form) + "\n";
    }
    cases += "      )\n      ;;\n";
  }
  return fill_frame(zsh_frame, commands, cases);
}

std::string fish_completion(std::vector<tool> commands) {
  const auto quoted = [](const std::string& text) {
    return "'" + absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"'", "\\'"}}) + "'";
  };
  auto& own_words = commands.front().words;
  std::erase_if(own_words, [](const std::string& word) { return word.ends_with('='); });
  for (const auto& input : completed_inputs())
    own_words.push_back("in=" + input);
  for (const auto& engine : completed_engines())
    own_words.push_back("out=" + engine);

  const auto without_command =
      fmt::format("complete -c dynamo-run -n 'not __fish_seen_subcommand_from {}'", command_names(commands, " "));
  std::string script = "# Made by 'dynamo-run completion fish'.\n";
  for (const auto& command : commands) {
    auto start = without_command;
    if (!command.name.empty()) {
      script += fmt::format("\n{} -a {} -d {}\n", without_command, command.name, quoted(command.summary));
      start = fmt::format("complete -c dynamo-run -n '__fish_seen_subcommand_from {}'", command.name);
    }
    for (const auto& word : command.words)
      script += fmt::format("{} -a {}\n", start, quoted(shell_word(word)));
    for (const auto& flag : command.flags) {
      const auto* takes = completes_as_path(flag) ? " -r" : " -x";
      script += fmt::format("{} -l {}{} -d {}\n", start, flag.name.substr(2), flag.value.empty() ? "" : takes,
                            quoted(flag.help));
    }
  }
  return script;
}

absl::Status print_completion(const arguments& given) {
  if (given.operands.size() != 1 || !given.values.empty() || !given.sets.empty())
    return invalid("'completion' takes one shell and nothing else: bash, zsh or fish");
  const auto& shell = given.operands.front();
  if (shell == "bash")
    return print(bash_completion(completed_commands()));
  if (shell == "zsh")
    return print(zsh_completion(completed_commands()));
  if (shell == "fish")
    return print(fish_completion(completed_commands()));
  return invalid("unknown shell {}{}", graph_file::quote(shell), graph_file::suggest(shell, {"bash", "zsh", "fish"}));
}

}  // namespace

tool completion_tool() {
  return {.name = "completion",
          .summary = "Print a script that completes commands, options and graphs in a shell",
          .usage = "\nUsage: dynamo-run completion bash|zsh|fish\n",
          .examples = "Examples:\n  source <(dynamo-run completion bash)\n  dynamo-run completion fish | source",
          .words = {"bash", "zsh", "fish"},
          .run = print_completion};
}

}  // namespace dynamo::cli
