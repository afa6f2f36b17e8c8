# Doxygen reads each header through this filter. It keeps the line numbers, so warnings point at the source.

# Friends that give the library access to an object's state are not for users.
/^ +template <(class[., ]*)+>$/ N
/(^|\n) *friend [^(]*;$/ s/[^\n]//g
/^ *friend .*[ &](\w+_of|enable_for|add_value)\(/ {
  :friend
  /^( *)friend [^\n]*([;}]|.*\n\1\})$/ !{
    N
    b friend
  }
  s/[^\n]//g
}

# Doxygen garbles the return type that follows this macro.
s/^( *)SHARDWISE_RULE /\1/

# Defaulted and deleted copies and moves need no comment.
/^ *(\w+|\w+& operator=)\((const )?\w+&&?\).* = (default|delete);$/ s/.*//

# Nor do deduction guides.
/^template <.*>$/ {
  N
  /\n[A-Z][a-z]\w*\(/ {
    :guide
    /[;{}]$/ !{
      N
      b guide
    }
    / -> .*;$/ s/[^\n]//g
  }
}

# Doxygen checks macros and C declarations only in a file that has a comment. So the header's opening comment is
# repeated at its end, as the comment of the file.
1,/^([^/]|$)/ {
  /^\/\//H
}
$ {
  p
  x
  s|\n/+|\n///|g
  s|^|\n/// \\file|
}
